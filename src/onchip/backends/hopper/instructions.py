"""Instructions that Gluon lacks, or names differently from one Triton release to the next."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

_TURNS, _VOTES = gl.constexpr(8), gl.constexpr(12)  # named barriers. Triton numbers its own from 0


@builtin
def _tma_add(descriptor: Any, coordinates: Any, tile: Any, _semantic: Any = None) -> None:
    handles = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, handles, tile.handle)


tma_add = getattr(tma, "async_atomic_add", _tma_add)


@builtin
def reinterpret(buffer: Any, shape: Any, _semantic: Any = None) -> Any:
    method = getattr(buffer, "reinterpret", None) or buffer._reinterpret
    return method(buffer.dtype, shape, buffer.layout, _semantic=_semantic)


@builtin
def _run(text: Any, _semantic: Any = None) -> Any:
    text = "mov.b32 $0, 0; " + getattr(text, "value", text)
    return gl.inline_asm_elementwise(text, "=r", [], dtype=gl.int32, is_pure=False, pack=1, _semantic=_semantic)


@gluon.jit
def await_turn(WARPGROUP: gl.constexpr) -> None:
    _run(f"bar.sync {_TURNS + WARPGROUP}, 256;")


@gluon.jit
def pass_turn(WARPGROUP: gl.constexpr) -> None:
    _run(f"bar.arrive {_TURNS + WARPGROUP}, 256;")


@gluon.jit
def any_over(pair: gl.tensor, limit: gl.tensor, WARPGROUP: gl.constexpr) -> gl.tensor:
    """One vote of the warpgroup on two values in each thread.

    Inline PTX cannot take a tensor and give a scalar, so two statements share one scope.
    """
    COMPARE: gl.constexpr = "{ .reg .pred over; setp.gt.f32 over, $2, $4; setp.gt.or.f32 over, $3, $4, over;"
    gl.inline_asm_elementwise(COMPARE, "=r,=r,f,f,f,f", [pair, limit], dtype=gl.int32, is_pure=False, pack=2)
    VOTE: gl.constexpr = f"bar.red.or.pred over, {_VOTES + WARPGROUP}, 128, over; "
    return _run(VOTE + "vote.sync.any.pred over, over, -1; selp.b32 $0, 1, 0, over; }") != 0


@gluon.jit
def await_global_writes(PENDING: gl.constexpr) -> None:
    """`tma.store_wait` returns once shared memory has been read. This waits until results have landed."""
    _run(f"cp.async.bulk.wait_group {PENDING}; bar.warp.sync 0xffffffff;")
