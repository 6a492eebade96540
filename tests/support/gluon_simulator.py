"""Runs the Gluon kernels on the CPU, in Triton's interpreter, with a thread for each partition.

It models shared memory (which starts as NaN), barrier phases, TMA bounds and address wrap-around,
and the order of asynchronous products. Partitions are interleaved at random at every barrier, so it
finds deadlocks, and stages that are overwritten while a product or a store still reads them. It
knows nothing of layouts, warps or proxy fences: only a GPU tests those.
"""

import ctypes
import importlib
import random
import re
import sys
import threading
import types
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

DTYPES = {"fp16": tl.float16, "fp32": tl.float32}


def number(x):
    return int(x.handle.data.item()) if isinstance(x, tl.tensor) else int(getattr(x, "value", x))


def numbers(xs):
    return [number(x) for x in xs]


def tensor(data, dtype):
    return tl.tensor(interpreter.TensorHandle(data.copy(), dtype), tl.block_type(dtype, list(data.shape)))


class Scheduler:
    """One partition runs at a time."""

    def __init__(self):
        self.turn, self.random = threading.Condition(), random.Random(0)
        self.waiting, self.running, self.error = {}, None, None

    def _pass_on(self):
        ready = [name for name, condition in self.waiting.items() if condition()]
        if self.waiting and not ready and not self.error:
            self.error = RuntimeError(f"deadlock among partitions {sorted(self.waiting)}")
        self.running = self.random.choice(ready) if ready else None
        self.turn.notify_all()

    def _resume(self, name):
        self.turn.wait_for(lambda: self.running == name or self.error)
        if self.error:
            raise self.error
        del self.waiting[name]

    def until(self, condition):
        name = self.running
        self.waiting[name] = condition
        self._pass_on()
        self._resume(name)

    def run(self, partitions):
        def body(name, function, args):
            with self.turn:
                try:
                    self._resume(name)
                    function(*args)
                except Exception as error:
                    self.error = self.error or error
                self._pass_on()

        self.waiting, self.error = dict.fromkeys(range(len(partitions)), lambda: True), None
        threads = [threading.Thread(target=body, args=(at, *each)) for at, each in enumerate(partitions)]
        with self.turn:
            for thread in threads:
                thread.start()
            self._pass_on()
        for thread in threads:
            thread.join()
        if self.error:
            raise self.error


scheduler = Scheduler()


class Barrier:
    def __init__(self, arrivals):
        self.arrivals, self.pending, self.bytes, self.phase = arrivals, arrivals, 0, 0

    def update(self, arrivals=0, expected=0):
        self.pending -= arrivals
        self.bytes += expected
        assert self.pending >= 0, "more arrivals than the phase takes"
        if self.pending == 0 and self.bytes == 0:
            self.pending, self.phase = self.arrivals, self.phase + 1
        scheduler.until(lambda: True)

    def wait(self, parity):
        scheduler.until(lambda: self.phase % 2 != number(parity))


class Buffer:
    layout = None

    def __init__(self, data, dtype):
        self.data, self.dtype, self.shape = data, dtype, [tl.constexpr(size) for size in data.shape]

    @classmethod
    def allocate(cls, dtype, shape, layout):
        if dtype == tl.int64:  # holds barriers
            return cls(np.empty(numbers(shape), object), dtype)
        *outer, rows, columns = [1, *numbers(shape)]
        blank = np.nan if dtype.is_floating() else -7
        # Columns first, so that a strip of them is contiguous.
        data = np.full((*outer, columns, rows), blank, interpreter._get_np_dtype(dtype))
        return cls(data.swapaxes(-1, -2)[0], dtype)

    def index(self, at):
        assert 0 <= number(at) < len(self.data)
        return Buffer(self.data[number(at)], self.dtype)

    def slice(self, start, length, dim=0):
        window = slice(number(start), number(start) + number(length))
        return Buffer(self.data[(slice(None),) * dim + (window,)], self.dtype)

    def permute(self, order):
        return Buffer(self.data.transpose(order), self.dtype)

    def reinterpret(self, dtype, shape, layout, _semantic=None):
        """A swizzled tile is stored as strips of columns, one after another."""
        _, rows, columns = numbers(shape)
        if columns > 64:  # half as many rows, in the memory of one strip
            return Buffer(
                _Pieces([x.T.reshape(rows, columns) for tile in self.data for x in np.hsplit(tile, 2)]), dtype
            )
        strips = [strip for tile in self.data for strip in np.hsplit(tile, tile.shape[1] // columns)]
        return Buffer(_Pieces([x for strip in strips for x in np.vsplit(strip, len(strip) // rows)]), dtype)

    def load(self, layout):
        return tensor(self.data, self.dtype)

    def store(self, value):
        assert value.dtype == self.dtype and value.handle.data.shape == self.data.shape
        self.data[...] = value.handle.data


class _Pieces(list):
    shape = ()


class Tma:
    """What a kernel sees of a `Descriptor`."""

    layout = None

    def __init__(self, descriptor):
        name, block = re.match(r"tensordesc<(\w+)\[([\d,]+)\]", descriptor.signature).groups()
        self.source, self.dtype, self.block_shape = descriptor, DTYPES[name], numbers(block.split(","))
        itemsize = descriptor.base.element_size()
        assert descriptor.base.data_ptr() % 16 == 0 and all(0 < size <= 1 << 32 for size in descriptor.shape)
        assert all(step * itemsize % 16 == 0 and step * itemsize < 1 << 40 for step in descriptor.strides[:-1])

    def reach(self, corner, buffer):
        """The tensor's memory, the offsets of the tile's elements that are in bounds, and which those are."""
        base, offsets, inside = self.source.base, np.uint64(0), True
        axes = zip(numbers(corner), np.ogrid[tuple(map(slice, self.block_shape))], strict=True)
        for (start, steps), size, stride in zip(axes, self.source.shape, self.source.strides, strict=True):
            inside = inside & (start + steps >= 0) & (start + steps < size)
            offsets = offsets + (start + steps).astype(np.uint64) * np.uint64(stride)
        size = base.untyped_storage().nbytes() - base.storage_offset() * base.element_size()
        memory = np.frombuffer((ctypes.c_char * size).from_address(base.data_ptr()), buffer.data.dtype)
        return memory, offsets[inside], inside.reshape(buffer.data.shape)


def tma_load(source, corner, barrier, target):
    memory, offsets, inside = source.reach(corner, target)
    target.data[...] = 0
    target.data[inside] = memory[offsets]
    barrier.data[0].update(expected=-target.data.nbytes)


def tma_write(add):
    def write(target, corner, source):
        memory, offsets, inside = target.reach(corner, source)

        def land():
            memory[offsets] = source.data[inside] + (memory[offsets] if add else 0)

        unwritten.setdefault(scheduler.running, []).append(land)

    return write


unwritten = {}


def wait_for_writes(outstanding):
    """Shared memory is read as late as the kernel allows."""
    queue = unwritten.get(scheduler.running, [])
    while len(queue) > number(outstanding):
        queue.pop(0)()


class Product:
    def __init__(self, left, right, sums, use_acc=True, is_async=False):
        self.operands = [x.data if isinstance(x, Buffer) else x.handle.data for x in (left, right)]
        self.seen = [x.tobytes() for x in self.operands]
        result = self.operands[0].astype(np.float32) @ self.operands[1].astype(np.float32)
        self.result = tensor(result + (getattr(sums, "result", sums).handle.data if use_acc else 0), tl.float32)
        in_flight.setdefault(scheduler.running, []).append(self)
        scheduler.until(lambda: True)


in_flight = {}


def wait_for_products(outstanding, deps):
    queue = in_flight[scheduler.running]
    while len(queue) > number(outstanding):
        product = queue.pop(0)
        if product.seen != [x.tobytes() for x in product.operands]:
            product.result.handle.data[...] = np.nan
    assert not any(x is pending for x in deps for pending in queue), "a product is used before it has been waited for"
    results = [x.result if isinstance(x, Product) else x for x in deps]
    return results[0] if len(results) == 1 else results


def inline_asm(text, constraints, args, dtype, is_pure, pack, _semantic=None):
    text = getattr(text, "value", text)
    if text.startswith("cvt.rn.f16x2"):
        low, high = (x.handle.data.astype(np.float16).view(np.uint16).astype(np.uint32) for x in args)
        return tensor((low | high << 16).view(np.int32), tl.int32)
    if "mul.f32" in text:
        return args[0] * args[1]
    if "setp.gt" in text:  # the first half of a vote
        votes[scheduler.running] = bool((args[0] > args[1]).handle.data.any())
    elif "bar.red" in text:
        return tl.cast(int(votes.pop(scheduler.running)), tl.int32)
    elif turn := re.search(r"bar\.(sync|arrive) \D*(\d+)", text):
        barrier = barriers.setdefault(turn[2], Barrier(2))
        phase = barrier.phase
        barrier.update(arrivals=1)
        scheduler.until(lambda: turn[1] == "arrive" or barrier.phase > phase)
    else:
        wait_for_writes(re.search(r"wait_group \D*(\d+)", text)[1])


barriers, votes = {}, {}


def warp_specialize(partitions, warps, registers):
    scheduler.run(partitions)
    assert not any(unwritten.values()), "a block ends before its shared memory has been read"
    barriers.clear()
    in_flight.clear()


class Layout(NamedTuple):
    arguments: str = ""


class Module(types.ModuleType):
    def __init__(self, name, fallback=None, **members):
        super().__init__(name)
        self.__dict__.update(members, _fallback=fallback)
        sys.modules[name] = self

    def __getattr__(self, name):
        if name.startswith("__") or self._fallback is None:
            raise AttributeError(name)
        return (lambda *args: Layout()) if name.endswith("Layout") else getattr(self._fallback, name)


def jit(function):
    function.__globals__.setdefault("tl", tl)  # the interpreter looks for it
    return triton.jit(function)


def constexpr_function(function):
    return lambda *args: function(*(getattr(x, "value", x) for x in args))


def ignore(*args, **kwargs):
    return None


def install():
    """Stands in for Gluon. Call it before the hopper backend is imported."""
    root = "triton.experimental.gluon"
    triton.runtime.jit.mangle_type(0)  # its first call imports the real Gluon
    gl = Module(
        root + ".language",
        tl,
        allocate_shared_memory=Buffer.allocate,
        arange=lambda start, end, layout: tl.arange(start, end),
        full=lambda shape, value, dtype, layout: tl.full(shape, value, dtype),
        convert_layout=lambda x, layout, assert_trivial=False: x,
        to_tensor=lambda x: tl.cast(x, tl.float32),
        num_warps=lambda: 4,
        inline_asm_elementwise=inline_asm,
        warp_specialize=warp_specialize,
    )
    importlib.import_module("triton.experimental").gluon = Module(
        root, jit=jit, constexpr_function=constexpr_function, language=gl
    )
    Module(root + ".language._core", builtin=lambda function: function)
    Module(root + ".language.nvidia")
    Module(
        root + ".language.nvidia.hopper",
        fence_async_shared=ignore,
        warpgroup_mma=Product,
        warpgroup_mma_wait=wait_for_products,
        tma=types.SimpleNamespace(
            async_load=tma_load,
            async_store=tma_write(False),
            async_atomic_add=tma_write(True),
            store_wait=wait_for_writes,
        ),
        mbarrier=types.SimpleNamespace(
            MBarrierLayout=Layout,
            init=lambda barrier, count: barrier.data.fill(Barrier(number(count))),
            arrive=lambda barrier, pred=True: barrier.data[0].update(arrivals=number(pred)),
            expect=lambda barrier, size: barrier.data[0].update(arrivals=1, expected=number(size)),
            wait=lambda barrier, parity: barrier.data[0].wait(parity),
        ),
    )
    tl.block_type.layout = None

    from onchip.backends import hopper
    from onchip.runtime import choice
    from onchip.tile import launch

    convert, declines = launch._for_interpreter, choice.declines
    launch._for_interpreter = lambda x: Tma(x) if isinstance(x, launch.Descriptor) else convert(x)
    hopper.INTERPRETED, hopper.gpu = False, lambda device: types.SimpleNamespace(capability=90)
    choice.declines = lambda name, *args: hopper.declines(*args) if name == "hopper" else declines(name, *args)
