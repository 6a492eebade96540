"""The order of the backward pass's blocks of keys, and the steps that each takes through its queries.

Every step reads q and d_out and adds to dq, which is more than main memory can serve. So blocks
that run at the same time have to be at nearly the same queries, for L2 to serve all but the first.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from onchip.backends.hopper.work import Item
from onchip.spec.problem import Problem
from onchip.tile import Value
from onchip.tile.device import gpu
from onchip.tile.schedule import Lists, Order, Walk, order, walk_of
from onchip.tile.sequences import Sequences, Span, span_of, transposed
from onchip.tile.views import cdiv

BLOCK = gl.constexpr(128)
_FEW_BLOCKS = 16


class Route(NamedTuple):
    """An item's steps: each block of its walk, for each of the query heads that it serves."""

    first_head: Value
    heads: Value
    stride: Value  # all heads take a block, and then the walk goes this way; or 0 if each head takes the whole walk


def key_order(problem: Problem, seqs: Sequences, heads: int) -> Order:
    """A group of heads fills the GPU two or four times, and each such wave walks back from where the last ended."""
    tiles = order(problem, seqs.cu_k, seqs.used_k, BLOCK.value, heads, by_keys=True)._replace(closing=0)
    wave, blocks = gpu(problem.device).multiprocessors, cdiv(problem.keys, BLOCK.value)
    left, right, _ = problem.band
    if left is not None and right is not None and 2 * (left + right) < problem.queries:
        return tiles._replace(mixed=wave, stretch=0)  # neighbours are two steps apart, and not two for every head
    if problem.deterministic:  # a head's blocks wait for each other, so few of them should start together
        waves = 4 if heads == problem.heads else 2
        return tiles._replace(mixed=min(waves * wave, 32 * blocks))
    if problem.packed or problem.mask or blocks < _FEW_BLOCKS:  # the walks are short, or known only on the device
        return tiles._replace(mixed=wave // 2)
    width = min(max((4 if 2 * blocks > wave else 2) * wave // blocks, 1), problem.batch * heads)
    return tiles._replace(mixed=width * blocks, stretch=max(round(wave / width), 1))


@gluon.jit
def route_of(seqs: Sequences, tiles: Order, lists: Lists, item: Item, STEP: gl.constexpr) -> tuple[Span, Walk, Route]:
    span, heads = span_of(seqs, item.batch), seqs.heads // tiles.heads
    walk = walk_of(transposed(span), lists, item.head * heads, item.block, BLOCK, STEP, True)
    stride = gl.where(tiles.stretch > 0, 1 - 2 * (item.block // gl.maximum(tiles.stretch, 1) & 1), 0)
    return span, walk, Route(item.head * heads, heads, stride)


@gluon.jit
def first_step(walk: Walk, route: Route) -> tuple[Value, Value]:
    return gl.where(route.stride < 0, walk.count - 1, 0), route.first_head


@gluon.jit
def next_step(walk: Walk, route: Route, step: Value, head: Value) -> tuple[Value, Value]:
    by_head, last_step, last_head = (
        route.stride == 0,
        step + 1 == walk.count,
        head + 1 == route.first_head + route.heads,
    )
    step = gl.where(by_head, gl.where(last_step, 0, step + 1), gl.where(last_head, step + route.stride, step))
    head = gl.where(by_head, head + last_step.to(gl.int32), gl.where(last_head, route.first_head, head + 1))
    return step, head
