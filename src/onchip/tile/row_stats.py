"""The pass before the backward pass: each query row's statistics, laid out by tile."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from onchip.spec.operands import Outputs
from onchip.spec.problem import Problem
from onchip.tile import Value
from onchip.tile.launch import Options, launch
from onchip.tile.scoring import is_folded
from onchip.tile.sequences import Sequences, Span, extent, first_slot, owner, slot_count
from onchip.tile.softmax import LOG2E
from onchip.tile.views import View, address, load_rows, padded, stats_view, view

LSE, DELTA, RESIDUAL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class RowStats(NamedTuple):
    """float32 (heads, slots, parts, block). Rows that see nothing have an LSE of +inf, so weights of 0."""

    base: Value
    slots: Value
    parts: Value  # constant: 3 with a residual


@triton.jit
def tile_number(
    slots: Value, seqs: Sequences, batch: Value, head: Value, block: Value, BLOCK: tl.constexpr
) -> tl.tensor:
    return head * slots + first_slot(seqs.cu_q, batch, seqs.queries, BLOCK) + block


@triton.jit
def load_stat(
    stats: RowStats, seqs: Sequences, span: Span, head: Value, rows: Value, PART: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """One statistic for each of `rows`. Rows past the last stored tile read 0, and must be masked."""
    first = tile_number(stats.slots, seqs, span.batch, head, 0, BLOCK).to(tl.int64) * (stats.parts * BLOCK)
    offsets = (rows // BLOCK * stats.parts + PART) * BLOCK + rows % BLOCK
    return tl.load(stats.base + first + offsets, rows < (span.q_len + BLOCK - 1) // BLOCK * BLOCK, 0.0)


@triton.jit
def query_tile(seqs: Sequences, BLOCK: tl.constexpr) -> tuple[Value, Value, Value, Value, Value]:
    """(batch, head, block, first row, length) for a program of a pass that only streams memory."""
    slot, head = tl.program_id(0) // seqs.heads, tl.program_id(0) % seqs.heads
    if seqs.cu_q is not None:
        batch = owner(seqs.cu_q, seqs.batch, seqs.queries, slot, BLOCK)
    else:
        batch = slot // ((seqs.queries + BLOCK - 1) // BLOCK)
    block = slot - first_slot(seqs.cu_q, batch, seqs.queries, BLOCK)
    start, length = extent(seqs.cu_q, seqs.used_q, batch, seqs.queries)
    return batch, head, block, start, tl.where(block >= 0, length, block * BLOCK)


@triton.jit
def _gather(
    stats: RowStats,
    seqs: Sequences,
    out: View,
    d_out: View,
    lse: View,
    residual: Value,
    d_lse: Value,
    delta: View,
    counters: Value,
    zeroed: Value,
    FOLDED: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ZEROS: tl.constexpr,
) -> None:
    batch, head, block, start, length = query_tile(seqs, BLOCK)
    if counters is not None:
        tl.store(counters + 4 * tl.program_id(0) + tl.arange(0, 4), 0)
    if block * BLOCK < length:
        rows = block * BLOCK + tl.arange(0, BLOCK)
        present, dims = rows < length, tl.arange(0, PADDED_DIM)
        rows += start
        output = load_rows(address(out, batch, head, rows), present, dims, DIM).to(tl.float32)
        sums = tl.sum(output * load_rows(address(d_out, batch, head, rows), present, dims, DIM).to(tl.float32), 1)
        if d_lse is not None:
            sums -= tl.load(address(d_lse, batch, head, rows), present, 0.0)
        tl.store(address(delta, batch, head, rows), sums, present)

        logs = tl.load(address(lse, batch, head, rows), present, float("-inf"))
        empty = logs == float("-inf")
        if FOLDED:
            logs *= LOG2E
        tile = tile_number(stats.slots, seqs, batch, head, block, BLOCK).to(tl.int64)
        parts = stats.base + tile * (stats.parts * BLOCK) + tl.arange(0, BLOCK)
        tl.store(parts + LSE * BLOCK, tl.where(empty, float("inf"), logs))
        tl.store(parts + DELTA * BLOCK, tl.where(empty, 0.0, sums))
        if residual is not None:
            tl.store(parts + RESIDUAL * BLOCK, tl.load(address(residual, batch, head, rows), ~empty, 0.0) * LOG2E)
        if zeroed is not None:
            for part in tl.static_range(0, ZEROS, 2048):
                tl.store(zeroed + tile * ZEROS + part + tl.arange(0, 2048), 0.0)


def row_stats(
    problem: Problem,
    seqs: Sequences,
    saved: Outputs,
    d_out: torch.Tensor,
    d_lse: torch.Tensor | None,
    block: int,
    counters: torch.Tensor | None = None,
    zeroed: torch.Tensor | None = None,
) -> tuple[RowStats, torch.Tensor]:
    """The statistics and `Gradients.delta`. Also clears, for each tile, a row of 4 `counters` and one of `zeroed`."""
    slots, parts = slot_count(problem, problem.queries, block), 2 if saved.residual is None else 3
    stats = RowStats(saved.lse.new_empty(problem.heads * slots * parts, block), slots, tl.constexpr(parts))
    delta = (saved.lse.new_zeros if problem.packed else saved.lse.new_empty)(problem.stats_shape)
    width = padded(problem.value_dim)
    sizes = (block, problem.value_dim, width, 0 if zeroed is None else zeroed.shape[1])
    args: tuple[Value, ...] = (
        stats,
        seqs,
        view(saved.out),
        view(d_out),
        *map(stats_view, (saved.lse, saved.residual, d_lse, delta)),
    )
    args += (counters, zeroed, is_folded(problem), *map(tl.constexpr, sizes))
    launch(_gather, problem.device, (slots * problem.heads, 1), args, Options(8 if block * width > 4096 else 4))
    return stats, delta
