"""The backward pass's single warps: one loads tiles, and two add the warpgroups' dq to global memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from onchip.backends.hopper.column_stats import load_stats
from onchip.backends.hopper.descriptors import tile_at
from onchip.backends.hopper.instructions import await_global_writes, tma_add, tma_load, tma_store
from onchip.backends.hopper.ring import Ring, acquire_for_tma, receive, release
from onchip.backends.hopper.routes import BLOCK, first_step, next_step, route_of
from onchip.backends.hopper.work import Mailbox, Queue, before_first, collect, draw, post
from onchip.tile import Value
from onchip.tile.mask_tiles import SKIPPED, class_row
from onchip.tile.row_stats import RowStats, tile_number
from onchip.tile.schedule import Lists, Order, visit
from onchip.tile.sequences import Sequences, Span


class Held(NamedTuple):
    """Each item takes a stage for its values, which come free first, and then one for its keys."""

    ring: Ring
    tiles: Value


class Streamed(NamedTuple):
    ring: Ring
    q: Value
    d_out: Value
    stats: Value


class Outbox(NamedTuple):
    ring: Ring
    tile: Value


class Turns(NamedTuple):
    """How many blocks of keys have written each piece of dq. The first stores it, and the others wait to add."""

    counts: Value = None
    classes: Value = None
    strict: Value = False  # each waits for all before it, and not just for the first


@gluon.jit
def load(
    sources: Value,
    mailbox: Mailbox,
    held: Held,
    streamed: Streamed,
    stats: RowStats,
    seqs: Sequences,
    tiles: Order,
    queue: Queue,
    lists: Lists,
    CONFIG: gl.constexpr,
) -> None:
    STEP: gl.constexpr = CONFIG.step
    q, k, v, d_out, row_stats = sources
    ticket, item = draw(queue, tiles, before_first(), BLOCK)
    letters, held_use, use = 0, 0, 0
    while item.block >= 0:
        post(mailbox, letters, item)
        letters += 1
        span, walk, route = route_of(seqs, tiles, lists, item, STEP)
        step, head = first_step(walk, route)
        for at in range(walk.count * route.heads):
            block, _edge = visit(walk, step)
            stage, barrier = acquire_for_tma(streamed.ring, use, STEP * 4 * (CONFIG.width + stats.parts))
            corner = tile_at(seqs.cu_q, item.batch, span.q_start, span.q_len, head, block * STEP)
            tma_load(q, corner, barrier, streamed.q.index(stage))
            tma_load(d_out, corner, barrier, streamed.d_out.index(stage))
            load_stats(row_stats, stats, seqs, item.batch, head, block, barrier, streamed.stats, stage)
            use += 1
            if at == 0:  # second, as these stages are the last to come free
                corner = tile_at(
                    seqs.cu_k, item.batch, span.k_start, span.k_len, head // seqs.group, item.block * BLOCK
                )
                stage, barrier = acquire_for_tma(held.ring, held_use, BLOCK * CONFIG.width * 2)
                tma_load(v, corner, barrier, held.tiles.index(stage))
                stage, barrier = acquire_for_tma(held.ring, held_use + 1, BLOCK * CONFIG.width * 2)
                tma_load(k, corner, barrier, held.tiles.index(stage))
                held_use += 2
            step, head = next_step(walk, route, step, head)
        ticket, item = draw(queue, tiles, ticket, BLOCK)
    post(mailbox, letters, item)


@gluon.jit
def _earlier_blocks(turns: Turns, seqs: Sequences, span: Span, head: Value, row: Value, block: Value) -> gl.tensor:
    """How many blocks of keys before `block` visit the queries from `row`. All of them hold earlier tickets."""
    first = gl.maximum(row + span.low, 0) // BLOCK
    count = block - first
    if turns.classes is not None:
        classes, count = class_row(turns.classes, seqs, span.batch, head, row), block * 0
        for start in range(first, block, 64):
            blocks = start + gl.arange(0, 64, gl.BlockedLayout([2], [32], [1], [0]))
            count += gl.sum((gl.load(classes + blocks, blocks < block, SKIPPED) != SKIPPED).to(gl.int32), 0)
    return count


@gluon.jit
def _end_turn(turns: Turns, piece: gl.tensor, PENDING: gl.constexpr) -> None:
    await_global_writes(PENDING)
    if piece >= 0:
        gl.atomic_add(turns.counts + 1 + piece, 1, sem="release")


@gluon.jit
def add_query_gradients(
    d_q: Value,
    mailbox: Mailbox,
    outbox: Outbox,
    stats: RowStats,
    seqs: Sequences,
    tiles: Order,
    lists: Lists,
    turns: Turns,
    WARPGROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    STEP: gl.constexpr = CONFIG.step
    letters, use = 0, 0
    item = collect(mailbox, letters)
    while item.block >= 0:
        span, walk, route = route_of(seqs, tiles, lists, item, STEP)
        step, head = first_step(walk, route)
        unannounced = -1
        for _at in range(walk.count * route.heads):
            block, _edge = visit(walk, step)
            tile = tile_number(stats.slots, seqs, item.batch, head, block, STEP)
            piece, turn = 2 * tile + WARPGROUP, 1
            if turns.counts is not None:
                turn = _earlier_blocks(turns, seqs, span, route.first_head, block * STEP, item.block)
                if turn > 0:
                    while gl.atomic_add(turns.counts + 1 + piece, 0, sem="acquire") < (turn if turns.strict else 1):
                        pass
            receive(outbox.ring, use)
            row = 2 * (tile * (CONFIG.pieces[0] + CONFIG.pieces[1]) + WARPGROUP * CONFIG.pieces[0])
            if turn == 0:
                tma_store(d_q, [row, 0], outbox.tile)
            else:
                tma_add(d_q, [row, 0], outbox.tile)
            if turns.strict:  # a step late, or this warp would spend the step waiting
                _end_turn(turns, unannounced, 1)
                unannounced = piece
            tma.store_wait(0)
            release(outbox.ring, use)
            if turns.counts is not None and not turns.strict and turn == 0:
                _end_turn(turns, piece, 0)
            use += 1
            step, head = next_step(walk, route, step, head)
        if turns.strict:
            _end_turn(turns, unannounced, 0)
        letters += 1
        item = collect(mailbox, letters)
