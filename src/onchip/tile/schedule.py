"""The order in which tiles are handed out, and the tiles that each one then visits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from onchip.spec.problem import Problem
from onchip.tile import Value
from onchip.tile.device import gpu
from onchip.tile.sequences import Span, extent, first_slot, owner, slot_count

_ONE_WAY = 1 << 30


class Order(NamedTuple):
    """Tickets for the tiles along one side, queries or keys."""

    tickets: Value
    batch: Value
    heads: Value
    total: Value
    cu: Value
    used: Value
    mixed: Value  # tiles in a group of heads
    closing: Value  # the fewest tiles in the last group
    descending: Value
    stretch: Value  # neighbouring tiles that walk the same way; 0 if heads walk one at a time


class Lists(NamedTuple):
    """For each tile, a count and then `2 * block + is_edge` for each block that the mask leaves."""

    entries: Value = None
    batch_stride: Value = None
    head_stride: Value = None
    width: Value = None
    cu: Value = None
    total: Value = None


class Walk(NamedTuple):
    """The blocks one tile visits, last first. Those from `first_full` to `last_full` need no mask."""

    count: Value
    last: Value
    first_full: Value
    last_full: Value
    entries: Value  # a pointer into `Lists`; else any integer, as a function cannot return None in a record


def order(problem: Problem, cu: Any, used: Any, block: int, heads: int, *, by_keys: bool = False) -> Order:
    """`heads` work items for each tile. One head at a time shares the most in L2.

    Uneven work ends with a group of heads that fills the GPU twice, so that no long tile starts late.
    """
    total = problem.keys if by_keys else problem.queries
    even = problem.band.keeps_all and problem.mask is None
    closing = 0 if even else 2 * gpu(problem.device).multiprocessors
    tickets = slot_count(problem, total, block) * heads
    return Order(tickets, problem.batch, heads, total, cu, used, 0, closing, int(not by_keys), _ONE_WAY)


@triton.jit
def locate(order: Order, ticket: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A ticket's (batch, head, block). The block is -1 for a packed sequence's spare slots.

    Heads go in groups, and within a group all heads' longest tiles come first.
    """
    if order.cu is not None:
        batch = owner(order.cu, order.batch, order.total, ticket // order.heads, BLOCK)
        first = first_slot(order.cu, batch, order.total, BLOCK)
        tiles = tl.maximum(first_slot(order.cu, batch + 1, order.total, BLOCK) - first, 1)
        lanes = order.heads
        place = ticket - first * lanes
    else:
        tiles = (order.total + BLOCK - 1) // BLOCK
        lanes = order.batch * order.heads
        place = ticket
    exists = (place >= 0) & (place < tiles * lanes)
    place = tl.where(exists, place, 0)

    size = tl.maximum(order.mixed // tiles, 1)
    before_last = tl.maximum(lanes - tl.maximum((order.closing + tiles - 1) // tiles, size), 0)
    first_lane = tl.where(place < before_last * tiles, place // (size * tiles) * size, before_last)
    width = tl.where(first_lane < before_last, tl.minimum(size, before_last - first_lane), lanes - before_last)
    within = place - first_lane * tiles
    rank = within // width
    head = first_lane + within - rank * width
    block = tl.where(order.descending != 0, tiles - 1 - rank, rank)

    if order.cu is not None:
        _, length = extent(order.cu, order.used, batch, order.total)
        block = tl.where(exists & (block * BLOCK < length), block, -1)
    else:
        batch = head // order.heads
        head -= batch * order.heads
    return batch, head, block


@triton.jit
def band_walk(span: Span, first_row: tl.tensor, last_row: tl.tensor, STEP: tl.constexpr) -> Walk:
    """The blocks of `STEP` keys that rows `first_row` to `last_row` see."""
    first_key = tl.maximum(first_row + span.low, 0)
    last_key = tl.minimum(last_row + span.high, span.k_len - 1)
    last = tl.maximum(last_key, 0) // STEP
    count = tl.where(first_key <= last_key, last - first_key // STEP + 1, 0)
    first_full = (tl.maximum(last_row + span.low, 0) + STEP - 1) // STEP
    last_full = tl.maximum(tl.minimum(first_row + span.high + 1, span.k_len), 0) // STEP - 1
    return Walk(count, last, first_full, last_full, count)


@triton.jit
def list_row(lists: Lists, batch: tl.tensor, head: tl.tensor, block: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    if lists.cu is not None:
        block += first_slot(lists.cu, batch, lists.total, BLOCK)
    start = batch.to(tl.int64) * lists.batch_stride + head.to(tl.int64) * lists.head_stride
    return lists.entries + start + block.to(tl.int64) * lists.width


@triton.jit
def tile_walk(span: Span, block: tl.tensor, BLOCK: tl.constexpr, STEP: tl.constexpr) -> Walk:
    return band_walk(span, block * BLOCK, tl.minimum((block + 1) * BLOCK, span.q_len) - 1, STEP)


@triton.jit
def walk_of(
    span: Span,
    lists: Lists,
    head: tl.tensor,
    block: tl.tensor,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    MASK_TAIL: tl.constexpr,
) -> Walk:
    """`MASK_TAIL` masks every block of a tile that overhangs its sequence, for passes that sum over its rows."""
    count, last, first_full, last_full, entries = tile_walk(span, block, BLOCK, STEP)
    if MASK_TAIL:
        last_full = tl.where((block + 1) * BLOCK > span.q_len, -1, last_full)
    if lists.entries is not None:
        row = list_row(lists, span.batch, head, block, BLOCK)
        count, entries = tl.load(row), row + 1
    return Walk(count, last, first_full, last_full, entries)


@triton.jit
def narrowed(walk: Walk, span: Span, first: tl.tensor, ROWS: tl.constexpr, STEP: tl.constexpr) -> tuple[Walk, Value]:
    """The part of a tile's walk that its `ROWS` rows from `first` need, and how many steps come before that."""
    own, before = walk, first * 0
    if not walk.entries.dtype.is_ptr():
        count, last, first_full, last_full, entries = tile_walk(span, first // ROWS, ROWS, STEP)
        own = Walk(tl.where(first < span.q_len, count, 0), last, first_full, last_full, entries)
        before = tl.where(own.count > 0, walk.last - last, 0)
    return own, before


@triton.jit
def visit(walk: Walk, step: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The block at `step`, and whether it needs a mask."""
    if walk.entries.dtype.is_ptr():
        entry = tl.load(walk.entries + step)
        block = entry >> 1
        edge = ((entry & 1) != 0) | (block < walk.first_full) | (block > walk.last_full)
    else:
        block = walk.last - step
        edge = (block < walk.first_full) | (block > walk.last_full)
    return block, edge
