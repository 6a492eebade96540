"""The online softmax, and its weights recomputed from the saved LSE.

When `scoring.folded`, scores stay unscaled and maxima are in base 2, so that a weight costs one
multiply-add and one exponential. Otherwise the maximum is subtracted first, which stays exact for
scores as large as `finfo.min`.
"""

import triton
import triton.language as tl

from onchip.tile import Value
from onchip.tile.scoring import Scoring

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)


@triton.jit
def _finite(top: tl.tensor) -> tl.tensor:
    """A row that has seen nothing subtracts 0, since -inf minus -inf is NaN."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def advance_scaled(top: tl.tensor, scores: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_top = tl.maximum(top, tl.max(scores, 1))
    base = _finite(new_top)
    return new_top, tl.exp2((top - base) * LOG2E), tl.exp2((scores - base[:, None]) * LOG2E)


@triton.jit
def advance(
    scoring: Scoring, top: tl.tensor, scores: tl.tensor, SLACK: tl.constexpr = 0.0
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new running maximum, the factor by which earlier sums decay, and this tile's weights.

    When folded, the maximum may lag by `SLACK` powers of two, so that it seldom moves.
    """
    if scoring.folded:
        scale_log2 = scoring.scale * LOG2E
        highest = tl.max(scores, 1) * scale_log2
        new_top = tl.where(highest - top > SLACK, highest, top) if SLACK > 0 else tl.maximum(top, highest)
        base = _finite(new_top)
        decay = tl.exp2(top - base)
        weights = tl.exp2(scores * scale_log2 - base[:, None])
    else:
        new_top, decay, weights = advance_scaled(top, scores)
    return new_top, decay, weights


@triton.jit
def weigh(scoring: Scoring, top: tl.tensor, scores: tl.tensor) -> tl.tensor:
    """The weights that a folded `advance` gives if no maximum moves. A row that would move has one over 2^SLACK."""
    return tl.exp2(scores * (scoring.scale * LOG2E) - tl.where(top == float("-inf"), -1e30, top)[:, None])


@triton.jit
def natural(scoring: Scoring, top: tl.tensor) -> tl.tensor:
    if scoring.folded:
        top = top * LN2
    return top


@triton.jit
def finish(top: tl.tensor, total: tl.tensor, sinks: Value, head: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """From a natural maximum: the factor that normalises each row, its LSE, and what rounding that lost."""
    decay = 1.0
    if sinks is not None:
        sink = tl.load(sinks + head)
        base = _finite(tl.maximum(top, sink))
        decay = tl.exp(top - base)
        total = total * decay + tl.exp(sink - base)
        top = base
    empty = total == 0
    total = tl.where(empty, 1.0, total)
    top = tl.where(empty, 0.0, top)
    log_total = tl.log(total)
    lse = top + log_total
    return tl.where(empty, 0.0, decay / total), tl.where(empty, float("-inf"), lse), (top - lse) + log_total


@triton.jit
def recompute(scoring: Scoring, scores: tl.tensor, lse: tl.tensor, residual: Value) -> tl.tensor:
    """Normalised weights. `lse` is in base 2 when folded, and +inf for rows that see nothing."""
    if scoring.folded:
        exponent = scores * (scoring.scale * LOG2E) - lse
    elif residual is not None:
        exponent = (scores - lse) * LOG2E - residual
    else:
        exponent = (scores - lse) * LOG2E
    return tl.exp2(exponent)
