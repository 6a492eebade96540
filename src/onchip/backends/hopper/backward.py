"""Launches the backward kernel, with the passes before and after it."""

import dataclasses

import torch
from torch import Tensor

from onchip.backends.hopper import query_gradient
from onchip.backends.hopper.backward_kernel import backward_kernel
from onchip.backends.hopper.backward_movers import Turns
from onchip.backends.hopper.descriptors import addressable, plain_descriptor, rows_descriptor
from onchip.backends.hopper.routes import BLOCK, key_order
from onchip.backends.hopper.tuning import backward_config, wide_configs
from onchip.backends.hopper.wide import wide_backward
from onchip.backends.hopper.work import Queue
from onchip.spec.operands import Gradients, Operands, Outputs
from onchip.spec.problem import Problem
from onchip.tile.device import gpu
from onchip.tile.launch import Options, launch
from onchip.tile.mask_tiles import classes_of, mask_tiles, tile_lists
from onchip.tile.replay import replayed
from onchip.tile.results import key_splits, new_key_gradients, sum_splits
from onchip.tile.row_stats import row_stats
from onchip.tile.scoring import scoring
from onchip.tile.sequences import sequences, slot_count
from onchip.tile.views import view


def _ordered(operands: Operands) -> Operands:
    """Offsets that decrease would leave a deterministic pass waiting for a block that no one runs."""
    assert operands.cu_seqlens_q is not None and operands.cu_seqlens_k is not None
    return operands._replace(
        cu_seqlens_q=operands.cu_seqlens_q.cummax(0).values, cu_seqlens_k=operands.cu_seqlens_k.cummax(0).values
    )


@replayed
def backward(
    problem: Problem, operands: Operands, saved: Outputs, d_out: Tensor, d_lse: Tensor | None, wanted: tuple[int, ...]
) -> Gradients:
    if wide := wide_configs(problem):
        return wide_backward(problem, operands, saved, d_out, d_lse, wide)
    if problem.deterministic and problem.packed:
        operands = _ordered(operands)
    config, seqs, classes = backward_config(problem), sequences(problem, operands), mask_tiles(problem, operands)
    q, k, v, d_out = map(addressable, (*operands[:3], d_out))
    block, step, width = BLOCK.value, config.step, config.width

    query_tiles = problem.heads * slot_count(problem, problem.queries, step)
    sums = saved.lse.new_empty(query_tiles, 64 * sum(config.pieces))
    counters = saved.lse.new_empty(query_tiles, 4, dtype=torch.int32)  # the queue's, and then the turns'
    turns = Turns()
    if problem.deterministic or not (problem.packed or problem.mask):  # else who comes first is not known for sure
        turns = Turns(counters, None if classes is None else classes_of(classes), problem.deterministic)
    zeroed = sums if turns.counts is None else None
    stats, delta = row_stats(problem, seqs, saved, d_out, d_lse, step, counters, zeroed)

    splits = key_splits(problem, block, classes)
    d_k, d_v = new_key_gradients(problem, k, seqs, splits)
    if d_k.dtype != k.dtype:
        config = dataclasses.replace(config, staged_out=False)
    tiles = key_order(problem, seqs, problem.kv_heads * splits)
    args = (
        *[
            rows_descriptor(x, rows, width, problem.packed)
            for x, rows in ((q, step), (k, block), (v, block), (d_out, step))
        ],
        plain_descriptor(stats.base.view(-1), (step,), 0),
        *[plain_descriptor(sums.view(-1, 32), (2 * piece, 32), 128) for piece in config.pieces],
        *[rows_descriptor(x, 64, width, problem.packed) if config.staged_out else None for x in (d_k, d_v)],
        view(d_k),
        view(d_v),
        stats,
        seqs,
        tiles,
        Queue(counters, 1),
        tile_lists(problem, seqs, classes, block, step, by_keys=True),
        turns,
        scoring(problem, operands),
        config,
    )
    blocks = min(tiles.tickets, gpu(problem.device).multiprocessors)
    launch(backward_kernel, problem.device, (blocks, 1), args, Options(maxnreg=168))
    del args, stats  # so that dq can take their memory
    d_k, d_v = sum_splits(problem, d_k, splits), sum_splits(problem, d_v, splits)
    return Gradients(query_gradient.rounded(problem, q, sums, turns.counts, seqs, config), d_k, d_v, delta)
