"""The statistics of a step's queries in shared memory, for kernels whose scores have queries as columns."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from onchip.backends.hopper.instructions import tma_load
from onchip.backends.hopper.registers import accumulator
from onchip.tile import Value, softmax
from onchip.tile.row_stats import LSE, RESIDUAL, RowStats, tile_number
from onchip.tile.scoring import Scoring
from onchip.tile.sequences import Sequences


@gluon.jit
def load_stats(
    source: Value,
    stats: RowStats,
    seqs: Sequences,
    batch: Value,
    head: Value,
    block: Value,
    barrier: Value,
    columns: Value,
    stage: Value,
) -> None:
    STEP: gl.constexpr = columns.shape[1]
    first = tile_number(stats.slots, seqs, batch, head, block, STEP) * stats.parts
    for part in gl.static_range(stats.parts):
        tma_load(source, [(first + part) * STEP], barrier, columns.index(stage * stats.parts + part))


@gluon.jit
def column_stat(columns: Value, stage: gl.tensor, PARTS: gl.constexpr, PART: gl.constexpr) -> gl.tensor:
    return columns.index(stage * PARTS + PART).load(gl.SliceLayout(0, accumulator(columns.shape[1])))[None, :]


@gluon.jit
def column_weights(
    scoring: Scoring, scores: gl.tensor, columns: Value, stage: gl.tensor, PARTS: gl.constexpr
) -> gl.tensor:
    lse = column_stat(columns, stage, PARTS, LSE)
    residual = column_stat(columns, stage, PARTS, RESIDUAL) if PARTS > RESIDUAL else None
    return softmax.recompute(scoring, scores, lse, residual)
