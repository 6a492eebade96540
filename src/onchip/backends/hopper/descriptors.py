"""TMA descriptors that clip each sequence at its own end.

The TMA unit reads zeros, and drops writes, outside a tensor's shape. For a dense batch that shape
is the sequence. A packed sequence is instead addressed so that its last row is the last of a
2^30-row axis, and two outer axes carry the address back, modulo 2^64. So a neighbour's NaN is never
read, its output is never overwritten, and head dims are padded for free.
"""

import functools

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from onchip.tile import Value
from onchip.tile.arguments import ELEMENT_TYPES, Descriptor

_ROWS = gl.constexpr(1 << 30)
MAX_ORIGIN = (1 << 31) - (1 << 16)


@functools.cache
def _signature(dtype: torch.dtype, block: tuple[int, ...], swizzle: int) -> str:
    layout = gl.NVMMASharedLayout(swizzle, 8 * dtype.itemsize, len(block))
    return f"tensordesc<{ELEMENT_TYPES[dtype]}[{','.join(map(str, block))}],{layout!r}>"


@functools.lru_cache(maxsize=1024)
def _strides_suit(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    outer = zip(shape[:-1], strides[:-1], strict=True)
    return strides[-1] == 1 and all(size == 1 or (step % 8 == 0 and 0 < step < 1 << 33) for size, step in outer)


def is_addressable(x: torch.Tensor) -> bool:
    """Whether the TMA unit can read `x` where it lies."""
    return x.data_ptr() % 16 == 0 and _strides_suit(x.shape, x.stride())


def addressable(x: torch.Tensor) -> torch.Tensor:
    return x if is_addressable(x) else x.clone(memory_format=torch.contiguous_format)


@functools.lru_cache(maxsize=1024)
def _axes(shape: tuple[int, ...], strides: tuple[int, ...], clipped: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    *outer, heads, dim = shape
    steps = [step if size > 1 else 8 for step, size in zip(strides, shape, strict=True)]
    row, head = steps[-3], steps[-2]
    if clipped:
        return (MAX_ORIGIN, MAX_ORIGIN, heads, _ROWS.value, dim), ((1 << 34) - row, row, head, row, 1)
    return (1, outer[0], heads, outer[1], dim), (8, steps[0], head, row, 1)


def rows_descriptor(x: torch.Tensor, rows: int, width: int, clipped: bool) -> Descriptor:
    """Tiles of `rows` tokens of one head, a part at a time (see `streams`). `clipped` goes with `clipped_at`."""
    part = width & -width
    signature = _signature(x.dtype, (1, 1, 1, rows, part), min(2 * part, 128))
    return Descriptor(x, *_axes(x.shape, x.stride(), clipped), signature)


def plain_descriptor(x: torch.Tensor, block: tuple[int, ...], swizzle: int) -> Descriptor:
    return Descriptor(x, tuple(x.shape), x.stride(), _signature(x.dtype, block, swizzle))


@gluon.jit
def clipped_at(start: Value, length: Value, head: Value, row: Value, column: Value) -> Value:
    """Coordinates of `row` among the `length` rows from `start`."""
    return start * 0 + _ROWS, start + length, head, _ROWS - length + row, start * 0 + column


@gluon.jit
def tile_at(cu: Value, batch: Value, start: Value, length: Value, head: Value, row: Value) -> Value:
    if cu is not None:
        coordinates = clipped_at(start, length, head, row, 0)
    else:
        coordinates = batch * 0, batch, head, row, batch * 0
    return coordinates
