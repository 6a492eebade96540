"""The forward kernel: persistent blocks of one loader warp and two or three maths warpgroups."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from onchip.backends.hopper.descriptors import tile_at
from onchip.backends.hopper.forward_loader import Cached, Shared, load, route
from onchip.backends.hopper.instructions import any_over, await_turn, pass_turn, tma_store
from onchip.backends.hopper.registers import (
    accumulator,
    band_bits,
    column_numbers,
    operand,
    pack,
    row_numbers,
    scale_rows,
    scale_rows_if_needed,
    store_tile,
    unpack,
)
from onchip.backends.hopper.ring import new_ring, receive, release
from onchip.backends.hopper.streams import Stream, new_tiles, start_scores
from onchip.backends.hopper.work import Queue, collect, new_mailbox
from onchip.tile import Value, softmax
from onchip.tile.schedule import Lists, Order, Walk, narrowed, visit
from onchip.tile.scoring import Scoring, drop, hide, modify, pairs_of, restore
from onchip.tile.sequences import Sequences, Span
from onchip.tile.views import address


class Results(NamedTuple):
    out: Value  # a View, unless the output is staged
    lse: Value
    residual: Value
    sinks: Value


@gluon.jit
def _lane_sums(weights: gl.tensor) -> gl.tensor:
    """Row sums within each thread. Adding across a row's four threads can wait until the tile ends."""
    return gl.sum(gl.sum(weights.reshape([64, weights.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def _scores(scoring: Scoring, span: Span, walk: Walk, step: Value, head: Value, rows: Value, products: Value) -> Value:
    STEP: gl.constexpr = products.shape[1]
    block, edge = visit(walk, step)
    pairs = pairs_of(span, head, rows[:, None], (block * STEP + column_numbers(STEP))[None, :])
    scores, _slope = modify(scoring, pairs, products)
    if edge:
        scores = hide(scoring, pairs, scores, band_bits(span, pairs.rows, block * STEP, STEP))
    return pairs, scores


@gluon.jit
def _take_turn(WARPGROUP: gl.constexpr, CONFIG: gl.constexpr) -> None:
    if CONFIG.turns:
        await_turn(WARPGROUP)
        pass_turn((WARPGROUP + 1) % CONFIG.warpgroups)


@gluon.jit
def _skip(shared: Shared, first: Value, end: Value, WARPGROUP: gl.constexpr, CONFIG: gl.constexpr) -> None:
    """Lets the blocks go by that only other warpgroups see."""
    for use in range(first, end):
        _take_turn(WARPGROUP, CONFIG)
        receive(shared.k.ring, use)
        release(shared.k.ring, use)
        receive(shared.v.ring, use)
        release(shared.v.ring, use)


@gluon.jit
def _attend(
    q: Value,
    shared: Shared,
    scoring: Scoring,
    span: Span,
    walk: Walk,
    head: gl.tensor,
    rows: gl.tensor,
    use: gl.tensor,
    top: gl.tensor,
    sums: gl.tensor,
    WARPGROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Each step's softmax runs while the tensor cores multiply the step before's weights by its values.

    With a folded scale, the inner loop bets that no row's maximum moves, and does not look for it. A step
    that loses shows it by the size of its weights, and the outer loop takes that step again.
    """
    OPERAND: gl.constexpr = operand(CONFIG.value_width)
    DTYPE: gl.constexpr = shared.q.tiles.dtype
    SLACK: gl.constexpr = 24 if gl.bfloat16 == DTYPE else 15
    totals = _lane_sums(gl.full([64, CONFIG.step], 0.0, gl.float32, accumulator(CONFIG.step)))
    step = use * 0
    _take_turn(WARPGROUP, CONFIG)
    while step < walk.count:
        k_stage = receive(shared.k.ring, use + step)
        pending_products = start_scores(shared.q.tiles, q, shared.k.tiles, k_stage, CONFIG.width)
        products = warpgroup_mma_wait(0, deps=[pending_products])
        release(shared.k.ring, use + step)
        pairs, scores = _scores(scoring, span, walk, step, head, rows, products)
        top, decay, weights = softmax.advance(scoring, top, scores, SLACK)
        totals = scale_rows(totals, decay) + _lane_sums(weights)
        words = pack(drop(scoring, pairs, weights), DTYPE)
        if step > 0:
            sums = scale_rows(sums, decay)

        step, lost = step + 1, step < 0
        while (step < walk.count) & ~lost:
            rounded = unpack(words, DTYPE, OPERAND)
            k_stage = receive(shared.k.ring, use + step)
            if CONFIG.turns:
                await_turn(WARPGROUP)
            pending_products = start_scores(shared.q.tiles, q, shared.k.tiles, k_stage, CONFIG.width)
            v_tile = shared.v.tiles.index(receive(shared.v.ring, use + step - 1))
            pending_sums = warpgroup_mma(rounded, v_tile, sums, is_async=True)
            if CONFIG.turns:
                pass_turn((WARPGROUP + 1) % CONFIG.warpgroups)

            products = warpgroup_mma_wait(1, deps=[pending_products])
            if not scoring.folded:
                release(shared.k.ring, use + step)
            pairs, scores = _scores(scoring, span, walk, step, head, rows, products)
            if scoring.folded:
                weights = softmax.weigh(scoring, top, scores)
                added = _lane_sums(weights)
                lost = any_over(added, 2.0 ** (SLACK - 1), WARPGROUP)
                release(shared.k.ring, use + step, ~lost)
                totals = gl.where(lost, totals, totals + added)
            else:
                top, decay, weights = softmax.advance(scoring, top, scores)
                totals = scale_rows(totals, decay) + _lane_sums(weights)
            weights = drop(scoring, pairs, weights)
            if not scoring.folded:  # without a branch or a vote here, ptxas moves the wait below to before the softmax
                receive(shared.v.ring, use + step - 1)
            sums, rounded = warpgroup_mma_wait(0, deps=[pending_sums, rounded])
            release(shared.v.ring, use + step - 1)
            words = pack(weights, DTYPE)
            if not scoring.folded:
                sums = scale_rows_if_needed(sums, decay)
            step += 1

        if lost:
            step -= 1
        else:
            rounded = unpack(words, DTYPE, OPERAND)
            v_tile = shared.v.tiles.index(receive(shared.v.ring, use + step - 1))
            pending_sums = warpgroup_mma(rounded, v_tile, sums, is_async=True)
            sums, rounded = warpgroup_mma_wait(0, deps=[pending_sums, rounded])
            release(shared.v.ring, use + step - 1)
    return top, gl.convert_layout(gl.sum(totals, 1), top.type.layout), sums


@gluon.jit
def _compute(
    out: Value,
    staging: Value,
    results: Results,
    shared: Shared,
    seqs: Sequences,
    cached: Cached,
    lists: Lists,
    scoring: Scoring,
    WARPGROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    if CONFIG.turns and CONFIG.warpgroups - 1 == WARPGROUP:
        pass_turn(0)
    letters, q_use, use = 0, 0, 0
    item = collect(shared.mailbox, letters)
    while item.block >= 0:
        span, walk = route(seqs, cached, lists, item, CONFIG)
        first = item.block * CONFIG.block + 64 * WARPGROUP
        rows = first + row_numbers(CONFIG.step)
        top = gl.full([64], float("-inf"), gl.float32, rows.type.layout)
        total = gl.full([64], 0.0, gl.float32, rows.type.layout)
        sums = gl.full([64, CONFIG.value_width], 0.0, gl.float32, accumulator(CONFIG.value_width))
        if walk.count > 0:
            q = receive(shared.q.ring, q_use) * CONFIG.warpgroups + WARPGROUP
            own, before = narrowed(walk, span, first, 64, CONFIG.step)
            _skip(shared, use, use + before, WARPGROUP, CONFIG)
            if own.count > 0:
                top, total, sums = _attend(
                    q, shared, scoring, span, own, item.head, rows, use + before, top, sums, WARPGROUP, CONFIG
                )
            release(shared.q.ring, q_use)
            _skip(shared, use + before + own.count, use + walk.count, WARPGROUP, CONFIG)
            q_use, use = q_use + 1, use + walk.count

        factor, lse, lost = softmax.finish(softmax.natural(scoring, top), total, results.sinks, item.head)
        sums = scale_rows(sums, restore(scoring, factor))
        if out is None:
            store_tile(
                results.out, item.batch, item.head, span.q_start + first, span.q_len - first, CONFIG.value_dim, sums
            )
        else:
            tma.store_wait(0)
            staging.index(WARPGROUP).store(sums.to(staging.dtype))
            fence_async_shared()
            corner = tile_at(seqs.cu_q, item.batch, span.q_start, span.q_len, item.head, first)
            tma_store(out, corner, staging.index(WARPGROUP))
        gl.store(address(results.lse, item.batch, item.head, span.q_start + rows), lse, rows < span.q_len)
        if results.residual is not None:
            gl.store(address(results.residual, item.batch, item.head, span.q_start + rows), lost, rows < span.q_len)
        letters += 1
        item = collect(shared.mailbox, letters)
    tma.store_wait(0)


@gluon.jit
def forward_kernel(
    q: Value,
    k: Value,
    v: Value,
    out: Value,
    results: Results,
    seqs: Sequences,
    cached: Cached,
    tiles: Order,
    queue: Queue,
    lists: Lists,
    scoring: Scoring,
    CONFIG: gl.constexpr,
) -> None:
    READERS: gl.constexpr = CONFIG.warpgroups
    shared = Shared(
        new_mailbox(READERS),
        Stream(new_ring(CONFIG.q_stages, READERS), new_tiles(q, CONFIG.q_stages * READERS, 64, CONFIG.width)),
        Stream(new_ring(CONFIG.stages, READERS), new_tiles(k, CONFIG.stages, CONFIG.step, CONFIG.width)),
        Stream(new_ring(CONFIG.stages, READERS), new_tiles(v, CONFIG.stages, CONFIG.step, CONFIG.value_width)),
    )
    staging = shared.q.tiles if out is None else new_tiles(out, READERS, 64, CONFIG.value_width)
    if READERS == 2:
        gl.warp_specialize(
            [
                (_compute, (out, staging, results, shared, seqs, cached, lists, scoring, 0, CONFIG)),
                (_compute, (out, staging, results, shared, seqs, cached, lists, scoring, 1, CONFIG)),
                (load, (q, k, v, shared, seqs, cached, tiles, queue, lists, CONFIG)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_compute, (out, staging, results, shared, seqs, cached, lists, scoring, 0, CONFIG)),
                (_compute, (out, staging, results, shared, seqs, cached, lists, scoring, 1, CONFIG)),
                (_compute, (out, staging, results, shared, seqs, cached, lists, scoring, 2, CONFIG)),
                (load, (q, k, v, shared, seqs, cached, tiles, queue, lists, CONFIG)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
