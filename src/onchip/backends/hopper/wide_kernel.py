"""The backward kernel for heads wider than 128, where the sums of dk, dv and dq do not fit in registers together.

A launch holds 128 tokens of one side, 64 for each warpgroup, and streams the other side. Holding
queries it sums dq. Holding keys it sums dk, dv or both. No sum leaves its warpgroup, so every
gradient repeats bit for bit.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from onchip.backends.hopper.column_stats import column_stat, column_weights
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
from onchip.backends.hopper.ring import new_ring, receive, release
from onchip.backends.hopper.routes import BLOCK, first_step, next_step
from onchip.backends.hopper.streams import Stream, new_tiles, start_scores
from onchip.backends.hopper.wide_loader import Shared, load, wide_route
from onchip.backends.hopper.work import Item, Queue, collect, new_mailbox
from onchip.tile import Value, softmax
from onchip.tile.row_stats import DELTA, LSE, RESIDUAL, RowStats, load_stat
from onchip.tile.schedule import Lists, Order, visit
from onchip.tile.scoring import Scoring, chain, drop, hide, modify, pairs_of, restore, score_gradient
from onchip.tile.sequences import Sequences, Span
from onchip.tile.views import View


@gluon.jit
def _new_sums(WIDTH: gl.constexpr, PART: gl.constexpr) -> Value:
    sums: Value = ()
    for _part in gl.static_range(WIDTH // PART):
        sums += (gl.full([64, PART], 0.0, gl.float32, accumulator(PART)),)
    return sums


@gluon.jit
def _start_sums(factors: gl.tensor, tiles: Value, stage: gl.tensor, sums: Value) -> Value:
    pending: Value = ()
    for part in gl.static_range(len(sums)):
        pending += (warpgroup_mma(factors, tiles.index(stage * len(sums) + part), sums[part], is_async=True),)
    return pending


@gluon.jit
def _await_sums(pending: Value, factors: gl.tensor) -> Value:
    sums: Value = ()
    for part in gl.static_range(len(pending)):
        sums += (warpgroup_mma_wait(0, deps=[pending[part], factors])[0],)
    return sums


@gluon.jit
def _store_sums(x: View, item: Item, own: Span, first: Value, DIM: gl.constexpr, sums: Value, factor: Value) -> None:
    PART: gl.constexpr = sums[0].shape[1]
    for part in gl.static_range(len(sums)):
        columns = View(x.base + part * PART, x.batch_stride, x.row_stride, x.head_stride)
        start, count = own.q_start + first, own.q_len - first
        store_tile(columns, item.batch, item.head, start, count, DIM - part * PART, sums[part] * factor)


@gluon.jit
def _compute(
    d_main: Value,
    d_v: Value,
    shared: Shared,
    stats: RowStats,
    seqs: Sequences,
    tiles: Order,
    lists: Lists,
    scoring: Scoring,
    WARPGROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    STEP: gl.constexpr = CONFIG.step
    mailbox, held, held_values, streamed, values, columns = shared
    DTYPE: gl.constexpr = held.tiles.dtype
    PART: gl.constexpr = streamed.tiles.shape[2]
    VALUE_PART: gl.constexpr = values.tiles.shape[2]
    VALUE_PARTS: gl.constexpr = CONFIG.value_width // VALUE_PART
    letters, held_use, use = 0, 0, 0
    item = collect(mailbox, letters)
    while item.block >= 0:
        span, own, walk, route = wide_route(seqs, tiles, lists, item, CONFIG)
        first = item.block * BLOCK + 64 * WARPGROUP
        mine = (first + row_numbers(STEP))[:, None]
        if not CONFIG.by_keys:
            lse = load_stat(stats, seqs, span, item.head, mine, LSE, STEP)
            row_delta = load_stat(stats, seqs, span, item.head, mine, DELTA, STEP)
            residual = load_stat(stats, seqs, span, item.head, mine, RESIDUAL, STEP) if stats.parts > RESIDUAL else None
        if CONFIG.sums_main:
            sums = _new_sums(CONFIG.width, PART)
        if CONFIG.sums_values:
            v_sums = _new_sums(CONFIG.value_width, VALUE_PART)
        if walk.count > 0:
            receive(held.ring, held_use)
            step, head = first_step(walk, route)
            end = use + walk.count * route.heads
            while use != end:
                half = WARPGROUP + (use >> 31)  # a zero that the compiler cannot see, or it hoists and spills
                block, edge = visit(walk, step)
                others = (block * STEP + column_numbers(STEP))[None, :]
                pairs = pairs_of(span, head, others, mine) if CONFIG.by_keys else pairs_of(span, head, mine, others)
                stage = receive(streamed.ring, use)
                pending_products = start_scores(held.tiles, half, streamed.tiles, stage, CONFIG.width)
                value_stage = receive(values.ring, use)
                if not CONFIG.sums_values:
                    pending_d_weights = start_scores(held_values, half, values.tiles, value_stage, CONFIG.value_width)
                products = warpgroup_mma_wait(0 if CONFIG.sums_values else VALUE_PARTS, deps=[pending_products])

                scores, slope = modify(scoring, pairs, products)
                if edge:
                    scores = hide(scoring, pairs, scores, band_bits(own, mine, block * STEP, STEP))
                if CONFIG.by_keys:
                    weights = column_weights(scoring, scores, columns, stage, stats.parts)
                else:
                    weights = softmax.recompute(scoring, scores, lse, residual)
                surviving = drop(scoring, pairs, weights)

                if CONFIG.sums_values:
                    words = pack(surviving, DTYPE)
                    rounded = unpack(words, DTYPE, operand(VALUE_PART))
                    if CONFIG.sums_main:
                        pending_d_weights = start_scores(
                            held_values, half, values.tiles, value_stage, CONFIG.value_width
                        )
                    pending_v = _start_sums(rounded, values.tiles, value_stage, v_sums)
                else:  # without a branch here, ptxas moves the wait below to before the exponentials
                    receive(values.ring, use)
                if CONFIG.sums_main:
                    d_weights = warpgroup_mma_wait(VALUE_PARTS if CONFIG.sums_values else 0, deps=[pending_d_weights])
                    if CONFIG.sums_values:  # no registers are left for the unrounded weights
                        weights = widen(words, DTYPE)
                    else:
                        release(values.ring, use)
                    delta = column_stat(columns, stage, stats.parts, DELTA) if CONFIG.by_keys else row_delta
                    d_scores = chain(scoring, score_gradient(scoring, weights, surviving, d_weights, delta), slope)
                    d_scores = gl.convert_layout(d_scores.to(DTYPE), operand(PART))
                    sums = _await_sums(_start_sums(d_scores, streamed.tiles, stage, sums), d_scores)
                if CONFIG.sums_values:
                    v_sums = _await_sums(pending_v, rounded)
                    release(values.ring, use)
                release(streamed.ring, use)
                use += 1
                step, head = next_step(walk, route, step, head)
            release(held.ring, held_use)
            held_use += 1

        if CONFIG.sums_main:
            _store_sums(d_main, item, own, first, CONFIG.dim, sums, scoring.scale)
        if CONFIG.sums_values:
            _store_sums(d_v, item, own, first, CONFIG.value_dim, v_sums, restore(scoring, gl.to_tensor(1.0)))
        letters += 1
        item = collect(mailbox, letters)


@gluon.jit
def wide_kernel(
    held: Value,
    held_values: Value,
    streamed: Value,
    streamed_values: Value,
    row_stats: Value,
    d_main: View,
    d_v: View,
    stats: RowStats,
    seqs: Sequences,
    tiles: Order,
    queue: Queue,
    lists: Lists,
    scoring: Scoring,
    CONFIG: gl.constexpr,
) -> None:
    STEP: gl.constexpr = CONFIG.step
    held_tiles = new_tiles(held, 2, 64, CONFIG.width)
    shared = Shared(
        new_mailbox(2),
        Stream(new_ring(1, 2), held_tiles),
        new_tiles(held, 2, 64, CONFIG.value_width) if CONFIG.sums_main else held_tiles,
        Stream(new_ring(CONFIG.stages, 2), new_tiles(held, CONFIG.stages, STEP, CONFIG.width)),
        Stream(new_ring(CONFIG.value_stages, 2), new_tiles(held, CONFIG.value_stages, STEP, CONFIG.value_width)),
        gl.allocate_shared_memory(gl.float32, [CONFIG.stages * stats.parts, STEP], row_stats.layout),
    )
    sources = held, held_values, streamed, streamed_values, row_stats
    gl.warp_specialize(
        [
            (_compute, (d_main, d_v, shared, stats, seqs, tiles, lists, scoring, 0, CONFIG)),
            (_compute, (d_main, d_v, shared, stats, seqs, tiles, lists, scoring, 1, CONFIG)),
            (load, (sources, shared, stats, seqs, tiles, queue, lists, CONFIG)),
        ],
        [4, 1],
        [240, 24],
    )
