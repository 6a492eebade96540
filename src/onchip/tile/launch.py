"""Compiles and launches kernels, specialising them on types alone.

Triton's own launcher compiles again whenever an integer is 1 or a multiple of 16, which makes the
set of kernels depend on the lengths, and its argument binder costs more than a small kernel runs
for. Here what the compiler may assume is said by type: see `arguments`.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from triton.runtime import driver
from triton.runtime.errors import OutOfResources

from onchip.tile import nvidia
from onchip.tile.arguments import ELEMENT_TYPES, SCALARS, Descriptor, Grid, Repeat, map_tensors, rebuild, types_of

Config = TypeVar("Config")
Result = TypeVar("Result")

INTERPRETED = bool(triton.knobs.runtime.interpret)


class Options(NamedTuple):
    num_warps: int = 4
    num_stages: int = 1
    maxnreg: int | None = None
    early: bool = False  # may start before the kernel ahead has ended, so it must wait for it with griddepcontrol


_kernels: dict[tuple[Any, ...], Any] = {}
_offline: list[tuple[Any, int, list[Any]]] = []
_observers: dict[int, Callable[..., None]] = {}  # by thread


def compile_count() -> int:
    """How many distinct kernels this process has used."""
    return len(_kernels)


@contextlib.contextmanager
def compile_only(target: Any, smem_bytes: int) -> Iterator[list[Any]]:
    """Within it, launches are compiled for `target` and collected, not run. Needs no GPU."""
    _offline.append((target, smem_bytes, []))
    try:
        yield _offline[-1][2]
    finally:
        _offline.pop()


@contextlib.contextmanager
def observed_by(observer: Callable[..., None]) -> Iterator[None]:
    """Tells `observer(prepare, args)` of this thread's launches. `prepare(args with slots)` gives a `Repeat`."""
    _observers[threading.get_ident()] = observer
    try:
        yield
    finally:
        del _observers[threading.get_ident()]


def offline_target() -> Any:
    return _offline[-1][0] if _offline else None


def _compile(kernel: Any, args: tuple[Any, ...], options: Options, target: Any) -> Any:
    constants, hints = {}, {}

    def declare(arg: Any, path: tuple[int, ...]) -> Any:
        if isinstance(arg, tuple):
            return rebuild(arg, [declare(item, (*path, at)) for at, item in enumerate(arg)])
        if isinstance(arg, Descriptor):
            return arg.signature
        if isinstance(arg, torch.Tensor):
            name, multiple = "*" + ELEMENT_TYPES[arg.dtype], 1 if arg.data_ptr() % 16 else 16
        elif type(arg) in SCALARS:
            name, multiple = SCALARS[type(arg)]
        else:
            constants[path] = arg.value if isinstance(arg, tl.constexpr) else arg
            return "constexpr"
        if multiple > 1:
            hints[path] = [["tt.divisibility", multiple]]
        return name

    signature = dict(zip(kernel.arg_names, declare(args, ()), strict=True))
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as Source
    else:
        from triton.compiler import ASTSource as Source  # type: ignore[no-redef]
    flags = {"num_warps": options.num_warps, "num_stages": options.num_stages, "enable_fp_fusion": True}
    if options.early:
        flags["launch_pdl"] = True
    if options.maxnreg:
        flags["maxnreg"] = options.maxnreg
    return triton.compile(Source(kernel, signature, constants, hints), target=target, options=flags)


def _for_interpreter(arg: Any) -> Any:
    if isinstance(arg, tuple):
        return rebuild(arg, [_for_interpreter(item) for item in arg])
    if isinstance(arg, bool):
        return tl.constexpr(arg)
    if isinstance(arg, torch.Tensor):
        return arg.detach().view(torch.uint8) if arg.dtype == torch.bool else arg.detach()
    return int(arg) if isinstance(arg, int) else arg


class _Indirect:
    """Launches through Triton, with the methods of `nvidia.Kernel`."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel

    def start(self, grid: Grid, args: tuple[Any, ...], stream: int) -> None:
        kernel = self.kernel
        if INTERPRETED:
            with torch._C.DisableTorchFunction():  # the interpreter's own copies are no part of a pass
                kernel[grid](*_for_interpreter(args))
        else:
            run = kernel.run  # loads the binary on first use, which sets `function`
            run(*grid, 1, stream, kernel.function, kernel.packed_metadata, None, None, None, *args)

    def prepare(self, grid: Grid, args: tuple[Any, ...]) -> Repeat:
        return lambda stream, tensors: self.start(grid, map_tensors(args, lambda slot: slot.tensor(tensors)), stream)


def _load(kernel: Any, device: torch.device, args: tuple[Any, ...], options: Options) -> nvidia.Kernel | _Indirect:
    if INTERPRETED:
        return _Indirect(kernel)
    if not nvidia.drives(device):
        return _Indirect(_compile(kernel, args, options, driver.active.get_current_target()))
    binary = _compile(kernel, args, options, nvidia.target(device))
    try:
        return nvidia.Kernel(binary, device, args)
    except nvidia.UnknownConvention:
        return _Indirect(binary)


@functools.cache
def _current(kind: str) -> tuple[Any, Any]:
    if kind == "cuda":
        return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
    return driver.active.get_current_device, driver.active.get_current_stream


def stream_if_current(device: torch.device) -> int | None:
    """The stream to launch on, unless `device` is not the current one or launches are only compiled."""
    if INTERPRETED or _offline:
        return None if _offline else 0
    current_device, stream = _current(device.type)
    index = device.index
    return stream(index) if current_device() == index else None


def launch(kernel: Any, device: torch.device, grid: Grid, args: tuple[Any, ...], options: Options) -> None:
    """Runs `kernel` on the current stream of `device`."""
    if _offline:
        target, smem_bytes, binaries = _offline[-1]
        binary = _compile(kernel, args, options, target)
        if binary.metadata.shared > smem_bytes:
            raise OutOfResources(binary.metadata.shared, smem_bytes, "shared memory")
        binaries.append(binary)
        return
    stream = stream_if_current(device)
    if stream is None:
        with torch.accelerator.device_index(device.index):
            return launch(kernel, device, grid, args, options)
    key = (id(kernel), device.index, options, types_of(args))
    loaded = _kernels.get(key)
    if loaded is None:
        loaded = _kernels[key] = _load(kernel, device, args, options)
    loaded.start(grid, args, stream)
    if observer := _observers.get(threading.get_ident()):
        observer(functools.partial(loaded.prepare, grid), args)


def first_that_fits(configs: tuple[Config, ...], attempt: Callable[[Config], Result]) -> Result:
    """The compiler adds buffers of its own for masks and biases, so only it knows what really fits."""
    for config in configs[:-1]:
        try:
            return attempt(config)
        except OutOfResources:
            continue
    return attempt(configs[-1])
