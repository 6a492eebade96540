"""Launches the forward kernel, on plain tensors or on a cache."""

import math

import torch

from onchip.backends.hopper.descriptors import MAX_ORIGIN, addressable, is_addressable, rows_descriptor
from onchip.backends.hopper.forward_kernel import Results, forward_kernel
from onchip.backends.hopper.forward_loader import Cached
from onchip.backends.hopper.tuning import Forward, forward_config
from onchip.backends.hopper.work import Queue
from onchip.spec.operands import Cache, Operands, Outputs
from onchip.spec.problem import Problem
from onchip.tile.arguments import Descriptor
from onchip.tile.cache.append import append
from onchip.tile.cache.attend import attend
from onchip.tile.cache.pages import pages_of
from onchip.tile.device import gpu
from onchip.tile.launch import Options, launch
from onchip.tile.mask_tiles import mask_tiles, tile_lists
from onchip.tile.replay import replayed
from onchip.tile.results import new_outputs
from onchip.tile.schedule import order
from onchip.tile.scoring import scoring
from onchip.tile.sequences import Sequences, sequences
from onchip.tile.views import cdiv, stats_view, view

_OPTIONS = {2: Options(maxnreg=168), 3: Options(maxnreg=128)}  # 65,536 registers over all the warpgroups


def _launch(
    problem: Problem,
    operands: Operands,
    seqs: Sequences,
    sources: tuple[Descriptor, Descriptor],
    cached: Cached,
    outputs: Outputs,
    config: Forward,
) -> None:
    tiles = order(problem, seqs.cu_q, seqs.used_q, config.block, problem.heads)
    lists = tile_lists(problem, seqs, mask_tiles(problem, operands), config.block, config.step)
    blocks = min(tiles.tickets, gpu(problem.device).multiprocessors)
    even = problem.band.keeps_all and not (problem.packed or problem.mask or cached.pages)
    queue = Queue(outputs.lse, 0) if even or blocks == tiles.tickets else Queue(outputs.lse.new_zeros(1), 1)
    q = rows_descriptor(addressable(operands.q), 64, config.width, problem.packed)
    out = rows_descriptor(outputs.out, 64, config.value_width, problem.packed) if config.staged_out else None
    results = Results(
        None if out else view(outputs.out), stats_view(outputs.lse), stats_view(outputs.residual), operands.sinks
    )
    args = (q, *sources, out, results, seqs, cached, tiles, queue, lists, scoring(problem, operands), config)
    launch(forward_kernel, problem.device, (blocks, 1), args, _OPTIONS[config.warpgroups])


@replayed
def forward(problem: Problem, operands: Operands) -> Outputs:
    config, seqs = forward_config(problem), sequences(problem, operands)
    outputs = new_outputs(problem, operands.q, seqs, problem.keeps_residual)
    k = rows_descriptor(addressable(operands.k), config.step, config.width, problem.packed)
    v = rows_descriptor(addressable(operands.v), config.step, config.value_width, problem.packed)
    _launch(problem, operands, seqs, (k, v), Cached(), outputs, config)
    return outputs


def _page_rows(store: torch.Tensor) -> int | None:
    """A page's stride in slots, if the TMA unit can reach every slot that way."""
    if store.shape[1] == 1 or not is_addressable(store):
        return None
    rows, rest = divmod(store.stride(0), store.stride(1))
    return rows if rest == 0 and rows * store.shape[0] + store.shape[1] < MAX_ORIGIN else None


def _long_chunk(problem: Problem) -> int:
    """The fewest queries whose tiles fill most of the GPU with no splitting of keys."""
    sure = 1 if problem.packed or problem.deterministic else problem.batch
    return 128 * cdiv(96, problem.heads * sure)


@replayed
def cached(problem: Problem, operands: Operands, cache: Cache) -> Outputs:
    """Long chunks take the forward kernel. Short ones are bound by memory, and split their keys."""
    operands = operands._replace(q=append(problem, operands, cache))
    config, seqs, fewest = forward_config(problem, cached=True), sequences(problem, operands), _long_chunk(problem)
    outputs = new_outputs(problem, operands.q, seqs, residual=False)
    longest = problem.queries if problem.max_queries is None or problem.deterministic else problem.max_queries
    k, v = operands.k, operands.v
    piece = config.step if cache.page_table is None else math.gcd(k.shape[1], config.step)
    straddles = piece < 16 or (cache.page_table is not None and cache.left_pad is not None)
    if longest < fewest or straddles or None in (page_rows := (_page_rows(k), _page_rows(v))):
        attend(problem, operands, cache, outputs)
        return outputs
    if problem.packed:
        attend(problem, operands, cache, outputs, up_to=fewest - 1)
    sources = rows_descriptor(k, piece, math.gcd(config.width, 64), True), rows_descriptor(v, piece, 64, True)
    _launch(problem, operands, seqs, sources, Cached(*page_rows, fewest, pages_of(problem, k, cache)), outputs, config)
    return outputs
