"""What a kernel may be passed, besides tensors and records, and what the compiler learns from each type.

An `int` is always a run-time int32, and a bool, None or other object is a constant.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

Grid = tuple[int, int]
Repeat = Callable[[int, list[torch.Tensor]], None]  # launches on a stream, with the tensors that its slots stand for


class Wide(int):
    """A run-time int64."""


class Wide8(int):
    """A run-time int64 that is a multiple of 8."""


class Wide16(int):
    """A run-time int64 that is a multiple of 16."""


class Int8x(int):
    """A run-time int32 that is a multiple of 8."""


class Descriptor:
    """A tensor as the TMA unit sees it. Has what Triton's launcher reads, which finds none inside a record."""

    __slots__ = ("base", "shape", "signature", "strides")
    padding = "zero"
    round_f32_to_tf32 = False

    def __init__(self, base: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], signature: str) -> None:
        self.base, self.shape, self.strides, self.signature = base, shape, strides, signature


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor in a recorded launch: a view of one of those that each replay brings."""

    number: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def tensor(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        base = tensors[self.number]
        start = base.storage_offset() * base.element_size() // self.dtype.itemsize
        return base.new_empty(0, dtype=self.dtype).set_(base.untyped_storage(), start, self.shape, self.strides)


ELEMENT_TYPES = {
    torch.bool: "u8", torch.uint8: "u8", torch.int8: "i8", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64",
    torch.uint16: "u16", torch.uint32: "u32", torch.uint64: "u64",
    torch.float8_e4m3fn: "fp8e4nv", torch.float8_e5m2: "fp8e5",
    torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64",
}  # fmt: skip
SCALARS = {int: ("i32", 1), float: ("fp32", 1), Wide: ("i64", 1), Wide8: ("i64", 8), Wide16: ("i64", 16)}
SCALARS[Int8x] = ("i32", 8)
_SAID_BY_TYPE = frozenset([*SCALARS, type(None)])
ONE = tl.constexpr(1)


def types_of(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """All about `args` that the compiled code depends on."""
    kinds = tuple(map(type, args))
    if _SAID_BY_TYPE.issuperset(kinds):
        return kinds
    key: list[Any] = list(kinds)
    for arg, kind in zip(args, kinds, strict=True):
        if kind in _SAID_BY_TYPE:
            continue
        if isinstance(arg, tuple):
            key.append(types_of(arg))
        elif kind is Descriptor:
            key.append(arg.signature)
        elif issubclass(kind, torch.Tensor):
            key.append((arg.dtype, arg.data_ptr() % 16 == 0))
        else:
            key.append(arg)
    return tuple(key)


def rebuild(like: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return type(like)(*items) if hasattr(like, "_fields") else tuple(items)


def map_tensors(arg: Any, change: Callable[[Any], Any]) -> Any:
    """`arg` with each tensor or `Slot` in it changed."""
    if isinstance(arg, tuple):
        return rebuild(arg, [map_tensors(item, change) for item in arg])
    if isinstance(arg, Descriptor):
        return Descriptor(change(arg.base), arg.shape, arg.strides, arg.signature)
    return change(arg) if isinstance(arg, torch.Tensor | Slot) else arg
