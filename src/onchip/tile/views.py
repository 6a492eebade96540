"""Strided tensors as kernel arguments."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from onchip.tile import Value
from onchip.tile.arguments import Wide, Wide8, Wide16


class View(NamedTuple):
    """(batch, rows, heads, dim) with adjacent dims. Packed tensors have a batch stride of 0."""

    base: Value
    batch_stride: Value
    row_stride: Value
    head_stride: Value


def stride(value: int, itemsize: int) -> int:
    """An int64 stride that tells the compiler whether 16-byte accesses stay aligned."""
    if itemsize == 1:
        return Wide(value) if value % 16 else Wide16(value)
    return Wide(value) if value % 8 else Wide8(value)


def view(x: torch.Tensor) -> View:
    strides, itemsize = x.stride()[:-1], x.element_size()
    return View(x, *[stride(step, itemsize) for step in (strides if len(strides) == 3 else (0, *strides))])


def stats_view(x: torch.Tensor | None) -> View | None:
    """For a tensor shaped as the LSE is."""
    if x is None:
        return None
    strides = x.stride()
    return View(x, Wide(strides[0] if len(strides) == 3 else 0), Wide(strides[-1]), Wide(strides[-2]))


def with_adjacent_dims(x: torch.Tensor) -> torch.Tensor:
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def padded(size: int, least: int = 16) -> int:
    """The power of two that holds `size`."""
    return max(least, 1 << (size - 1).bit_length())


@triton.jit
def address(x: View, batch: tl.tensor, head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    start = x.base + batch.to(tl.int64) * x.batch_stride + head.to(tl.int64) * x.head_stride
    return start + rows.to(tl.int64) * x.row_stride


@triton.jit
def load_rows(starts: tl.tensor, present: tl.tensor, dims: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """A tile from a pointer for each row. Absent rows and dims are 0, whatever memory holds."""
    mask = present[:, None]
    if dims.shape[0] != DIM:
        mask = mask & (dims < DIM)[None, :]
    return tl.load(starts[:, None] + dims[None, :], mask, 0.0)


@triton.jit
def store_rows(starts: tl.tensor, present: tl.tensor, dims: tl.tensor, DIM: tl.constexpr, tile: tl.tensor) -> None:
    mask = present[:, None]
    if dims.shape[0] != DIM:
        mask = mask & (dims < DIM)[None, :]
    tl.store(starts[:, None] + dims[None, :], tile.to(starts.dtype.element_ty), mask)
