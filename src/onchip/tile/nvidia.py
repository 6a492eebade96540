"""Loads and launches compiled kernels through NVIDIA's driver.

Triton's launcher is built by a C compiler at the first call, and at every call it unpacks the
arguments and encodes each TMA descriptor anew. That is a third of the host's time for a small pass.
"""

import contextlib
import ctypes
import functools
import itertools
import struct
import threading
from collections.abc import Callable, Iterator
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

from onchip.tile.arguments import SCALARS, Descriptor, Grid, Repeat, Slot

# From cuda.h.
_MAX_DYNAMIC_SHARED_SIZE = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_L2_PROMOTION_128B = 2
_PREFER_SHARED = 1
_MAP_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}

# Each parameter takes a multiple of 8 bytes in our buffer. By type: its `struct` code, and its own size.
_FORMATS = {"i32": ("i4x", 4), "fp32": ("f4x", 4), "i64": ("q", 8), "pointer": ("Q", 8), "map": ("128s", 128)}
_SCRATCH = 2  # Triton ends every parameter list with pointers to its global and its profiler's scratch memory


class UnknownConvention(Exception):
    """The kernel's parameters are not the ones expected, as under a profiler that rewrites it."""


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


_EARLY = (c_int * 18)(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, 1)  # a CUlaunchAttribute


@functools.cache
def _driver() -> Any:
    """None before CUDA 12.4, which cannot list a kernel's parameters."""
    with contextlib.suppress(OSError):
        library = ctypes.CDLL("libcuda.so.1")
        return library if hasattr(library, "cuFuncGetParamInfo") else None
    return None


def drives(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and _driver() is not None


def target(device: torch.device) -> Any:
    major, minor = torch.cuda.get_device_capability(device)
    return GPUTarget("cuda", 10 * major + minor, 32)


def _check(status: int, action: str) -> None:
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA could not {action}: {(text.value or b'unknown error').decode()} ({status})")


def _ensure_context(index: int) -> None:
    """A thread has none until it makes a call that needs one, and torch may have served it from caches."""
    cuda, context = _driver(), c_void_p()
    cuda.cuCtxGetCurrent(byref(context))
    if not context:
        device = c_int()
        _check(cuda.cuDeviceGet(byref(device), index), "find the device")
        _check(cuda.cuDevicePrimaryCtxRetain(byref(context), device), "open the device")
        _check(cuda.cuCtxSetCurrent(context), "open the device")


def _encode(form: tuple[Any, ...], address: int) -> bytes:
    index, dtype, swizzle, box, shape, strides = form
    _ensure_context(index)
    itemsize = dtype.itemsize
    cuda, rank, space = _driver(), len(shape), ctypes.create_string_buffer(256)
    aligned = c_void_p(ctypes.addressof(space) + 127 & -128)
    sizes = (c_uint64 * rank)(*shape[::-1]), (c_uint64 * rank)(*[itemsize * step for step in strides[-2::-1]])
    steps = (c_uint * rank)(*box[::-1]), (c_uint * rank)(*[1] * rank)
    status = cuda.cuTensorMapEncodeTiled(
        aligned, _MAP_TYPES[dtype], rank, c_void_p(address), *sizes, *steps, 0, swizzle, _L2_PROMOTION_128B, 0
    )
    _check(status, f"describe a tensor of shape {shape} and strides {strides}")
    encoded = bytearray(ctypes.string_at(aligned, 128))
    reach = itemsize * sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    version = c_int()
    cuda.cuDriverGetVersion(byref(version))
    if version.value <= 13010 and reach + 1 < 128 << 10:  # a flag that CUTLASS and later Tritons clear too
        encoded[10] &= ~0x20
    return bytes(encoded)


@functools.lru_cache(maxsize=256)
def _tensor_maps(*form: Any) -> Callable[[int], bytes]:
    """A map's 128 bytes depend on its form and address alone, and torch's allocator reuses addresses."""
    return functools.lru_cache(maxsize=512)(functools.partial(_encode, form))


def _flatten(args: tuple[Any, ...], flat: list[Any]) -> list[Any]:
    """The run-time arguments. A descriptor's shape and strides follow it."""
    for arg in args:
        kind = type(arg)
        if kind is float:
            flat.append(ctypes.c_float(arg).value)
        elif kind in SCALARS:
            flat.append(arg)
        elif isinstance(arg, tuple):
            _flatten(arg, flat)
        elif kind is Descriptor:
            flat += (arg, *arg.shape, *arg.strides)
        elif kind is Slot or isinstance(arg, torch.Tensor):
            flat.append(arg)
    return flat


def _parameter_types(args: tuple[Any, ...]) -> Iterator[str]:
    """One for each item of `_flatten`."""
    for arg in args:
        if isinstance(arg, tuple):
            yield from _parameter_types(arg)
        elif type(arg) in SCALARS:
            yield SCALARS[type(arg)][0]
        elif isinstance(arg, Descriptor):
            yield from ("map", *["i32"] * len(arg.shape), *["i64"] * len(arg.shape))
        elif isinstance(arg, torch.Tensor):
            yield "pointer"


def _parameter_sizes(function: c_void_p) -> Iterator[int]:
    number, offset, size = 0, c_size_t(), c_size_t()
    while not _driver().cuFuncGetParamInfo(function, c_size_t(number), byref(offset), byref(size)):
        yield size.value
        number += 1


class Kernel:
    """A compiled kernel on the current device, for arguments of the same types as `args`."""

    def __init__(self, binary: Any, device: torch.device, args: tuple[Any, ...]) -> None:
        about, cuda, module = binary.metadata, _driver(), c_void_p()
        self.name, self.index, self.function = binary.name, device.index, c_void_p()
        limit = torch.get_device_module(device).get_device_properties(device).shared_memory_per_block_optin
        if about.shared > limit:
            raise OutOfResources(about.shared, limit, "shared memory")
        _ensure_context(self.index)
        action = f"load the kernel {self.name}"
        _check(cuda.cuModuleLoadData(byref(module), binary.kernel), action)
        _check(cuda.cuModuleGetFunction(byref(self.function), module, self.name.encode()), action)
        _check(cuda.cuFuncSetAttribute(self.function, _MAX_DYNAMIC_SHARED_SIZE, about.shared), action)
        if about.shared > 48 << 10:
            _check(cuda.cuFuncSetCacheConfig(self.function, _PREFER_SHARED), action)

        types = list(_parameter_types(args))
        codes, sizes = zip(*[_FORMATS[name] for name in types + ["pointer"] * _SCRATCH], strict=True)
        if about.global_scratch_size or about.profile_scratch_size or sizes != tuple(_parameter_sizes(self.function)):
            raise UnknownConvention
        self.pointers = [at for at, name in enumerate(types) if name == "pointer"]
        described = [(at, x.base.dtype) for at, x in enumerate(_flatten(args, [])) if isinstance(x, Descriptor)]
        self.maps = [
            (at, (self.index, dtype, tile["swizzle"], tuple(tile["block_size"])))
            for (at, dtype), tile in zip(described, about.tensordesc_meta or (), strict=True)
        ]

        self.pack = struct.Struct("<" + "".join(codes[:-_SCRATCH])).pack_into
        starts = list(itertools.accumulate([max(size, 8) for size in sizes], initial=0))
        self.buffer = ctypes.create_string_buffer(starts.pop())
        self.parameters = (c_void_p * len(starts))(*[ctypes.addressof(self.buffer) + start for start in starts])
        self.config = _Config(
            (1, 1, 1), (32 * about.num_warps, 1, 1), about.shared, None, ctypes.addressof(_EARLY), about.launch_pdl
        )
        self.grid, self.reference, self.lock = self.config.grid, byref(self.config), threading.Lock()
        self.call = cuda.cuLaunchKernelEx

    def _launch(self, grid: Grid, values: list[Any], stream: int) -> None:
        with self.lock:
            self.pack(self.buffer, 0, *values)
            self.grid[0], self.grid[1] = grid
            self.config.stream = stream
            status = self.call(self.reference, self.function, self.parameters, None)
            if status:
                _ensure_context(self.index)
                status = self.call(self.reference, self.function, self.parameters, None)
        if status and 0 not in grid:
            _check(status, f"launch the kernel {self.name}")

    def start(self, grid: Grid, args: tuple[Any, ...], stream: int) -> None:
        values = _flatten(args, [])
        for at in self.pointers:
            values[at] = values[at].data_ptr()
        for at, tile in self.maps:
            values[at] = _tensor_maps(*tile, values[at].shape, values[at].strides)(values[at].base.data_ptr())
        self._launch(grid, values, stream)

    def prepare(self, grid: Grid, args: tuple[Any, ...]) -> Repeat:
        """`args` has a `Slot` for each tensor."""
        fixed = _flatten(args, [])
        pointers = [(at, fixed[at].number) for at in self.pointers]
        maps = [
            (at, fixed[at].base.number, _tensor_maps(*tile, fixed[at].shape, fixed[at].strides))
            for at, tile in self.maps
        ]

        def repeat(stream: int, tensors: list[torch.Tensor]) -> None:
            values = fixed.copy()
            for at, number in pointers:
                values[at] = tensors[number].data_ptr()
            for at, number, map_at in maps:
                values[at] = map_at(tensors[number].data_ptr())
            self._launch(grid, values, stream)

        return repeat
