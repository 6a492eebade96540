"""The backward kernel: five matrix products a step, on transposed scores.

A block holds 128 keys, 64 for each warpgroup, whose dk and dv stay in registers. dq needs both
warpgroups' score gradients, so it runs one step late: by then the other half has long been written,
and the two can drift apart until one does its arithmetic while the other has the tensor cores.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from onchip.backends.hopper.backward_movers import (
    Held,
    Outbox,
    Streamed,
    Turns,
    add_query_gradients,
    load,
)
from onchip.backends.hopper.column_stats import column_stat, column_weights
from onchip.backends.hopper.descriptors import tile_at
from onchip.backends.hopper.instructions import reinterpret, tma_store
from onchip.backends.hopper.query_gradient import to_register_order
from onchip.backends.hopper.registers import (
    accumulator,
    band_bits,
    column_numbers,
    operand,
    pack,
    row_numbers,
    store_tile,
    unpack,
    widen,
)
from onchip.backends.hopper.ring import acquire, new_barriers, new_ring, publish, receive, release
from onchip.backends.hopper.routes import BLOCK, first_step, next_step, route_of
from onchip.backends.hopper.streams import new_tiles
from onchip.backends.hopper.work import Mailbox, Queue, collect, new_mailbox
from onchip.tile import Value
from onchip.tile.row_stats import DELTA, RowStats
from onchip.tile.schedule import Lists, Order, visit
from onchip.tile.scoring import Scoring, chain, drop, hide, modify, pairs_of, restore, score_gradient
from onchip.tile.sequences import Sequences, transposed


class Exchange(NamedTuple):
    """Two steps' score gradients. Phase n ends when both warpgroups have written step n's and read step n - 1's."""

    barrier: Value
    tiles: Value


class Shared(NamedTuple):
    mailbox: Mailbox
    held: Held
    streamed: Streamed
    exchange: Exchange


@gluon.jit
def _start_product(left: Value, right: Value) -> Value:
    WIDTH: gl.constexpr = right.shape[1]
    return warpgroup_mma(
        left, right, gl.full([64, WIDTH], 0.0, gl.float32, accumulator(WIDTH)), use_acc=False, is_async=True
    )


@gluon.jit
def _start_dots(keys: Value, queries: Value, TRIMMED: gl.constexpr) -> Value:
    """Leaves out the last 32 of 128 columns if they are padding. A wait then counts two products."""
    if TRIMMED:
        pending = _start_product(keys.slice(0, 64, 1), queries.slice(0, 64, 1).permute((1, 0)))
        pending = warpgroup_mma(keys.slice(64, 32, 1), queries.slice(64, 32, 1).permute((1, 0)), pending, is_async=True)
    else:
        pending = _start_product(keys, queries.permute((1, 0)))
    return pending


@gluon.jit
def _start_query_gradient(
    exchange: Exchange, k_tile: Value, use: Value, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr
) -> Value:
    """This warpgroup's half of the step before `use`: half the queries if there are 128, or half the dims."""
    d_scores = exchange.tiles.index((use + 1) & 1)
    if CONFIG.step == 128:
        pending = _start_product(d_scores.slice(64 * WARPGROUP, 64, 1).permute((1, 0)), k_tile)
    else:
        pending = _start_product(
            d_scores.permute((1, 0)), k_tile.slice(CONFIG.pieces[0] * WARPGROUP, CONFIG.pieces[WARPGROUP], 1)
        )
    return pending


@gluon.jit
def _send(outbox: Outbox, use: gl.tensor, d_q: gl.tensor) -> None:
    acquire(outbox.ring, use)
    outbox.tile.store(to_register_order(d_q))
    fence_async_shared()
    publish(outbox.ring, use)


@gluon.jit
def _store(target: Value, corner: Value, staging: Value, tile: gl.tensor) -> None:
    tma.store_wait(0)
    staging.store(tile.to(staging.dtype))
    fence_async_shared()
    tma_store(target, corner, staging)


@gluon.jit
def _compute(
    d_k: Value,
    d_v: Value,
    k_target: Value,
    v_target: Value,
    shared: Shared,
    outbox: Outbox,
    seqs: Sequences,
    tiles: Order,
    lists: Lists,
    scoring: Scoring,
    WARPGROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    STEP: gl.constexpr = CONFIG.step
    OPERAND: gl.constexpr = operand(CONFIG.width)
    mailbox, held, streamed, exchange = shared
    STATS: gl.constexpr = streamed.stats.shape[0] // CONFIG.stages
    # dk and dv leave through the half of a held tile that this warpgroup alone reads last: of k, or else of v.
    VIA_K: gl.constexpr = CONFIG.staged_out and CONFIG.width == 128
    VIA_V: gl.constexpr = CONFIG.staged_out and CONFIG.width == 64
    letters, held_use, use = 0, 0, 0
    item = collect(mailbox, letters)
    while item.block >= 0:
        span, walk, route = route_of(seqs, tiles, lists, item, STEP)
        first = item.block * BLOCK + 64 * WARPGROUP
        k_sums = gl.full([64, CONFIG.width], 0.0, gl.float32, accumulator(CONFIG.width))
        v_sums = gl.full([64, CONFIG.width], 0.0, gl.float32, accumulator(CONFIG.width))
        if walk.count > 0:
            v_stage, k_stage = receive(held.ring, held_use), receive(held.ring, held_use + 1)
            step, head = first_step(walk, route)
            first_use, end = use, use + walk.count * route.heads
            while use != end:
                # Adding a zero that the compiler cannot see keeps 24 matrix descriptors from being hoisted and spilled.
                k_tile, v_tile = held.tiles.index(k_stage + (use >> 31)), held.tiles.index(v_stage + (use >> 31))
                k_half, v_half = k_tile.slice(64 * WARPGROUP, 64), v_tile.slice(64 * WARPGROUP, 64)
                block, edge = visit(walk, step)
                rows, keys = block * STEP + column_numbers(STEP), first + row_numbers(STEP)
                pairs = pairs_of(span, head, rows[None, :], keys[:, None])
                stage = receive(streamed.ring, use)
                q_tile, d_out_tile = streamed.q.index(stage), streamed.d_out.index(stage)

                pending_products = _start_dots(k_half, q_tile, CONFIG.trims_keys)
                pending_d_weights = _start_dots(v_half, d_out_tile, CONFIG.trims_values)
                products = warpgroup_mma_wait(2 if CONFIG.trims_values else 1, deps=[pending_products])
                scores, slope = modify(scoring, pairs, products)
                if edge:
                    scores = hide(scoring, pairs, scores, band_bits(transposed(span), pairs.keys, block * STEP, STEP))
                weights = column_weights(scoring, scores, streamed.stats, stage, STATS)
                surviving = drop(scoring, pairs, weights)
                words = pack(surviving, q_tile.dtype)
                weights_operand = unpack(words, q_tile.dtype, OPERAND)
                if CONFIG.early_dv:
                    pending_v = warpgroup_mma(weights_operand, d_out_tile, v_sums, is_async=True)
                    mbarrier.wait(exchange.barrier, (use + 1) & 1)
                    d_weights = warpgroup_mma_wait(1, deps=[pending_d_weights])
                    weights = widen(words, q_tile.dtype)
                else:
                    d_weights = warpgroup_mma_wait(0, deps=[pending_d_weights])
                delta = column_stat(streamed.stats, stage, STATS, DELTA)
                d_scores = score_gradient(scoring, weights, surviving, d_weights, delta)
                d_scores = chain(scoring, d_scores, slope).to(q_tile.dtype)

                if not CONFIG.early_dv:
                    mbarrier.wait(exchange.barrier, (use + 1) & 1)
                pending_d_q = _start_query_gradient(exchange, k_tile, use, WARPGROUP, CONFIG)
                exchange.tiles.index(use & 1).slice(64 * WARPGROUP, 64).store(d_scores)
                d_scores_operand = gl.convert_layout(d_scores, OPERAND)
                if not CONFIG.early_dv:
                    pending_v = warpgroup_mma(weights_operand, d_out_tile, v_sums, is_async=True)
                pending_k = warpgroup_mma(d_scores_operand, q_tile, k_sums, is_async=True)
                d_q = warpgroup_mma_wait(1 if CONFIG.early_dv else 2, deps=[pending_d_q])
                if not VIA_V:
                    release(held.ring, held_use, use + 1 == end)
                if use != first_use:
                    _send(outbox, use - 1, d_q)
                else:
                    fence_async_shared()
                    if CONFIG.staged_out:  # the item before has left its stage by now
                        tma.store_wait(0)
                        release(held.ring, held_use - (1 if VIA_K else 2), held_use > 0)
                mbarrier.arrive(exchange.barrier)
                v_sums, k_sums, weights_operand, d_scores_operand = warpgroup_mma_wait(
                    0, deps=[pending_v, pending_k, weights_operand, d_scores_operand]
                )
                release(streamed.ring, use)
                use += 1
                step, head = next_step(walk, route, step, head)

            mbarrier.wait(exchange.barrier, (use + 1) & 1)
            pending_d_q = _start_query_gradient(exchange, held.tiles.index(k_stage), use, WARPGROUP, CONFIG)
            d_q = warpgroup_mma_wait(0, deps=[pending_d_q])
            if not VIA_K:
                release(held.ring, held_use + 1)
            if CONFIG.staged_out:
                halves = reinterpret(held.tiles, [2 * CONFIG.kv_stages, 64, CONFIG.width])
                spare = halves.index(2 * (k_stage if VIA_K else v_stage) + WARPGROUP)
                corner = tile_at(seqs.cu_k, item.batch, span.k_start, span.k_len, item.head, first)
                _store(k_target, corner, spare, k_sums * scoring.scale)
            held_use += 2
            _send(outbox, use - 1, d_q)
            if CONFIG.staged_out:
                _store(v_target, corner, spare, restore(scoring, v_sums))

        if not CONFIG.staged_out or walk.count == 0:
            start, count = span.k_start + first, span.k_len - first
            store_tile(d_k, item.batch, item.head, start, count, CONFIG.dim, k_sums * scoring.scale)
            store_tile(d_v, item.batch, item.head, start, count, CONFIG.value_dim, restore(scoring, v_sums))
        letters += 1
        item = collect(mailbox, letters)
    tma.store_wait(0)


@gluon.jit
def _new_outbox(WIDTH: gl.constexpr) -> Outbox:
    tile = gl.allocate_shared_memory(gl.float32, [2 * WIDTH, 32], gl.NVMMASharedLayout(128, 32, 2))
    return Outbox(new_ring(1, 1), tile)


@gluon.jit
def backward_kernel(
    q: Value,
    k: Value,
    v: Value,
    d_out: Value,
    row_stats: Value,
    first_d_q: Value,
    second_d_q: Value,
    k_target: Value,
    v_target: Value,
    d_k: Value,
    d_v: Value,
    stats: RowStats,
    seqs: Sequences,
    tiles: Order,
    queue: Queue,
    lists: Lists,
    turns: Turns,
    scoring: Scoring,
    CONFIG: gl.constexpr,
) -> None:
    STEP: gl.constexpr = CONFIG.step
    mailbox = new_mailbox(4)
    held = Held(new_ring(CONFIG.kv_stages, 2), new_tiles(k, CONFIG.kv_stages, BLOCK, CONFIG.width))
    streamed = Streamed(
        new_ring(CONFIG.stages, 2),
        new_tiles(q, CONFIG.stages, STEP, CONFIG.width),
        new_tiles(d_out, CONFIG.stages, STEP, CONFIG.width),
        gl.allocate_shared_memory(gl.float32, [CONFIG.stages * stats.parts, STEP], row_stats.layout),
    )
    shared = Shared(mailbox, held, streamed, Exchange(new_barriers(1, 2).index(0), new_tiles(q, 2, BLOCK, STEP)))
    first, second = _new_outbox(CONFIG.pieces[0]), _new_outbox(CONFIG.pieces[1])
    gl.warp_specialize(
        [
            (_compute, (d_k, d_v, k_target, v_target, shared, first, seqs, tiles, lists, scoring, 0, CONFIG)),
            (_compute, (d_k, d_v, k_target, v_target, shared, second, seqs, tiles, lists, scoring, 1, CONFIG)),
            (load, ((q, k, v, d_out, row_stats), mailbox, held, streamed, stats, seqs, tiles, queue, lists, CONFIG)),
            (add_query_gradients, (first_d_q, mailbox, first, stats, seqs, tiles, lists, turns, 0, CONFIG)),
            (add_query_gradients, (second_d_q, mailbox, second, stats, seqs, tiles, lists, turns, 1, CONFIG)),
        ],
        [4, 1, 1, 1],
        [240, 24, 24, 24],
    )
