"""Launches the backward pass for heads wider than 128."""

from torch import Tensor

from onchip.backends.hopper.descriptors import addressable, plain_descriptor, rows_descriptor
from onchip.backends.hopper.routes import BLOCK
from onchip.backends.hopper.tuning import Wide
from onchip.backends.hopper.wide_kernel import wide_kernel
from onchip.backends.hopper.work import Queue
from onchip.spec.operands import Gradients, Operands, Outputs
from onchip.spec.problem import Problem
from onchip.tile.device import gpu
from onchip.tile.launch import Options, launch
from onchip.tile.mask_tiles import mask_tiles, tile_lists
from onchip.tile.results import key_splits, new_key_gradients, new_query_gradient, sum_splits
from onchip.tile.row_stats import row_stats
from onchip.tile.schedule import order
from onchip.tile.scoring import scoring
from onchip.tile.sequences import sequences
from onchip.tile.views import view


def wide_backward(
    problem: Problem, operands: Operands, saved: Outputs, d_out: Tensor, d_lse: Tensor | None, configs: tuple[Wide, ...]
) -> Gradients:
    seqs, classes = sequences(problem, operands), mask_tiles(problem, operands)
    q, k, v, d_out = map(addressable, (*operands[:3], d_out))
    block, step, widths = BLOCK.value, configs[0].step, (configs[0].width, configs[0].value_width)
    stats, delta = row_stats(problem, seqs, saved, d_out, d_lse, step)
    splits = key_splits(problem, block, classes)
    d_q, (d_k, d_v) = new_query_gradient(problem, q, seqs), new_key_gradients(problem, k, seqs, splits)

    for config in configs:
        if config.by_keys:
            sources, d_main = (k, v, q, d_out), d_k
            tiles = order(problem, seqs.cu_k, seqs.used_k, block, problem.kv_heads * splits, by_keys=True)
        else:
            sources, d_main = (q, d_out, k, v), d_q
            tiles = order(problem, seqs.cu_q, seqs.used_q, block, problem.heads)
        args = (
            *[rows_descriptor(x, step, width, problem.packed) for x, width in zip(sources, widths * 2, strict=True)],
            plain_descriptor(stats.base.view(-1), (step,), 0),
            view(d_main),
            view(d_v),
            stats,
            seqs,
            tiles,
            Queue(saved.lse.new_zeros(1), 1),
            tile_lists(problem, seqs, classes, block, step, by_keys=config.by_keys),
            scoring(problem, operands),
            config,
        )
        blocks = min(tiles.tickets, gpu(problem.device).multiprocessors)
        launch(wide_kernel, problem.device, (blocks, 1), args, Options(maxnreg=168))
    return Gradients(d_q, sum_splits(problem, d_k, splits), sum_splits(problem, d_v, splits), delta)
