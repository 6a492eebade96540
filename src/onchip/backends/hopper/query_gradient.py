"""The float32 sums of dq, kept in the order that the warpgroups' registers hold them.

Shared-memory bandwidth bounds the backward pass. In this order each thread writes 16 bytes with no
bank conflict, and the pass that rounds the sums puts them back in rows for nothing.
"""

import triton
import triton.language as tl
from torch import Tensor

from onchip.backends.hopper.tuning import Backward
from onchip.spec.problem import Problem
from onchip.tile import Value
from onchip.tile.launch import Options, launch
from onchip.tile.results import new_query_gradient
from onchip.tile.row_stats import query_tile, tile_number
from onchip.tile.sequences import Sequences
from onchip.tile.views import View, address, view


@triton.jit
def to_register_order(piece: tl.tensor) -> tl.tensor:
    """Rows are (warp, half, lane / 4) and columns (repeat, lane % 4, pair)."""
    WIDTH: tl.constexpr = piece.shape[1]
    return piece.reshape([4, 2, 8, WIDTH // 8, 4, 2]).permute(3, 0, 2, 4, 1, 5).reshape([2 * WIDTH, 32])


@triton.jit
def _in_rows(sums: Value, WIDTH: tl.constexpr, scale: Value, DTYPE: tl.constexpr) -> tl.tensor:
    piece = (tl.load(sums + tl.arange(0, 64 * WIDTH)) * scale).to(DTYPE)
    return piece.reshape([WIDTH // 8, 4, 8, 4, 2, 2]).permute(1, 4, 2, 0, 3, 5).reshape([64, WIDTH])


@triton.jit
def _round(
    sums: Value, counts: Value, d_q: View, slots: Value, seqs: Sequences, scale: Value, CONFIG: tl.constexpr
) -> None:
    batch, head, block, start, length = query_tile(seqs, CONFIG.step)
    if block * CONFIG.step < length:
        tile = tile_number(slots, seqs, batch, head, block, CONFIG.step).to(tl.int64)
        sums += tile * (64 * (CONFIG.pieces[0] + CONFIG.pieces[1]))
        for part in tl.static_range(2):
            piece = _in_rows(sums + part * 64 * CONFIG.pieces[0], CONFIG.pieces[part], scale, d_q.base.dtype.element_ty)
            if counts is not None:  # a piece that no block wrote holds anything
                piece = tl.where(tl.load(counts + 1 + 2 * tile + part) > 0, piece, 0.0)
            rows = block * CONFIG.step + part * (CONFIG.step - 64) + tl.arange(0, 64)
            dims = part * (CONFIG.width - CONFIG.pieces[0]) + tl.arange(0, CONFIG.pieces[part])
            targets = address(d_q, batch, head, start + rows)[:, None] + dims[None, :]
            tl.store(targets, piece, (rows < length)[:, None] & (dims < CONFIG.dim)[None, :])


def rounded(
    problem: Problem, q: Tensor, sums: Tensor, counts: Tensor | None, seqs: Sequences, config: Backward
) -> Tensor:
    """`sums` has a row for each tile."""
    d_q = new_query_gradient(problem, q, seqs)
    args = (sums, counts, view(d_q), sums.shape[0] // problem.heads, seqs, float(problem.scale), config)
    launch(_round, problem.device, (sums.shape[0], 1), args, Options(4))
    return d_q
