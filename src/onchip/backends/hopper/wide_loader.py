"""The loader warp of the backward pass for wide heads."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from onchip.backends.hopper.column_stats import load_stats
from onchip.backends.hopper.descriptors import tile_at
from onchip.backends.hopper.ring import acquire_for_tma
from onchip.backends.hopper.routes import BLOCK, Route, first_step, next_step, route_of
from onchip.backends.hopper.streams import Stream, load_tile
from onchip.backends.hopper.work import Item, Mailbox, Queue, before_first, draw, post
from onchip.tile import Value
from onchip.tile.row_stats import RowStats
from onchip.tile.schedule import Lists, Order, Walk, visit, walk_of
from onchip.tile.sequences import Sequences, Span, span_of, transposed


class Shared(NamedTuple):
    """Each side has a main tensor, q or k, and a value tensor, d_out or v."""

    mailbox: Mailbox
    held: Stream
    held_values: Value
    streamed: Stream
    streamed_values: Stream
    stats: Value


@gluon.jit
def wide_route(
    seqs: Sequences, tiles: Order, lists: Lists, item: Item, CONFIG: gl.constexpr
) -> tuple[Span, Span, Walk, Route]:
    """As `route_of`, after the span a second one, whose queries are the side that is held."""
    if CONFIG.by_keys:
        span, walk, route = route_of(seqs, tiles, lists, item, CONFIG.step)
        own = transposed(span)
    else:
        span = span_of(seqs, item.batch)
        walk = walk_of(span, lists, item.head, item.block, BLOCK, CONFIG.step, False)
        one = item.head * 0 + 1
        own, route = span, Route(item.head, one, one)
    return span, own, walk, route


@gluon.jit
def _load_held(
    sources: Value, shared: Shared, use: Value, cu: Value, own: Span, head: Value, block: Value, CONFIG: gl.constexpr
) -> None:
    WIDTHS: gl.constexpr = CONFIG.width + (CONFIG.value_width if CONFIG.sums_main else 0)
    _stage, barrier = acquire_for_tma(shared.held.ring, use, BLOCK * WIDTHS * 2)
    for half in gl.static_range(2):
        corner = tile_at(cu, own.batch, own.q_start, own.q_len, head, block * BLOCK + 64 * half)
        load_tile(sources[0], corner, barrier, shared.held.tiles, half, CONFIG.width)
        if CONFIG.sums_main:
            load_tile(sources[1], corner, barrier, shared.held_values, half, CONFIG.value_width)


@gluon.jit
def load(
    sources: Value,
    shared: Shared,
    stats: RowStats,
    seqs: Sequences,
    tiles: Order,
    queue: Queue,
    lists: Lists,
    CONFIG: gl.constexpr,
) -> None:
    STEP: gl.constexpr = CONFIG.step
    STATS_BYTES: gl.constexpr = STEP * 4 * stats.parts if CONFIG.by_keys else 0
    _held, _held_values, main, values, row_stats = sources
    ticket, item = draw(queue, tiles, before_first(), BLOCK)
    letters, held_use, use = 0, 0, 0
    while item.block >= 0:
        post(shared.mailbox, letters, item)
        letters += 1
        _span, own, walk, route = wide_route(seqs, tiles, lists, item, CONFIG)
        kv_head = route.first_head // seqs.group
        step, head = first_step(walk, route)
        for at in range(walk.count * route.heads):
            block, _edge = visit(walk, step)
            streamed_head = head if CONFIG.by_keys else kv_head
            corner = tile_at(seqs.cu_q, item.batch, own.k_start, own.k_len, streamed_head, block * STEP)
            stage, barrier = acquire_for_tma(shared.streamed.ring, use, STEP * CONFIG.width * 2 + STATS_BYTES)
            load_tile(main, corner, barrier, shared.streamed.tiles, stage, CONFIG.width)
            if CONFIG.by_keys:
                load_stats(row_stats, stats, seqs, item.batch, head, block, barrier, shared.stats, stage)
            stage, barrier = acquire_for_tma(shared.streamed_values.ring, use, STEP * CONFIG.value_width * 2)
            load_tile(values, corner, barrier, shared.streamed_values.tiles, stage, CONFIG.value_width)
            use += 1
            if at == 0:  # last, as this stage is the last to come free
                held_head = kv_head if CONFIG.by_keys else head
                _load_held(sources, shared, held_use, seqs.cu_q, own, held_head, item.block, CONFIG)
                held_use += 1
            step, head = next_step(walk, route, step, head)
        ticket, item = draw(queue, tiles, ticket, BLOCK)
    post(shared.mailbox, letters, item)
