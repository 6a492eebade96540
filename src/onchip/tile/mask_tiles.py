"""Classifies a mask's tiles as skipped, partial or full, and lists the ones each kernel tile visits."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from onchip.spec import operands as spec
from onchip.spec.operands import Operands
from onchip.spec.problem import Problem
from onchip.tile import Value, codegen
from onchip.tile.arguments import Wide
from onchip.tile.captured import table
from onchip.tile.launch import Options, launch
from onchip.tile.schedule import Lists, Order, list_row, locate, order, tile_walk
from onchip.tile.scoring import pairs_of
from onchip.tile.sequences import Sequences, first_slot, sequences, slot_count, span_of, transposed
from onchip.tile.views import cdiv

SIDE = tl.constexpr(spec.MASK_BLOCK)
SKIPPED, PARTIAL, FULL = tl.constexpr(spec.SKIPPED), tl.constexpr(spec.PARTIAL), tl.constexpr(spec.FULL)


class Classes(NamedTuple):
    """`Operands.mask_tiles`. When packed, its rows are the slots of all sequences."""

    base: Value
    batch_stride: Value
    head_stride: Value
    width: Value


def _strides(x: torch.Tensor) -> tuple[int, int]:
    return Wide(x.stride(0) * (x.shape[0] > 1)), Wide(x.stride(1) * (x.shape[1] > 1))


def classes_of(tiles: torch.Tensor) -> Classes:
    return Classes(tiles, *_strides(tiles), tiles.shape[3])


def _longest(problem: Problem, by_keys: bool) -> int:
    """A deterministic pass would wait for ever on tiles that a wrong bound hid, so it trusts none."""
    total, bound = (problem.keys, problem.max_keys) if by_keys else (problem.queries, problem.max_queries)
    return total if bound is None or problem.deterministic else max(1, min(total, bound))


@triton.jit
def class_row(classes: Classes, seqs: Sequences, batch: tl.tensor, head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The classes of the tiles that hold query `rows`."""
    slot = rows // SIDE
    if seqs.cu_q is not None:
        slot += first_slot(seqs.cu_q, batch, seqs.queries, SIDE)
    start = batch.to(tl.int64) * classes.batch_stride + head.to(tl.int64) * classes.head_stride
    return classes.base + start + slot.to(tl.int64) * classes.width


@triton.jit
def _classify(classes: Classes, seqs: Sequences, tiles: Order, mask: tl.constexpr, captured: Value) -> None:
    batch, head, block = locate(tiles, tl.program_id(0), SIDE)
    if block >= 0:
        span = span_of(seqs, batch)
        walk = tile_walk(span, block, SIDE, SIDE)
        row = class_row(classes, seqs, batch, head, block * SIDE)
        rows = (block * SIDE + tl.arange(0, SIDE))[:, None]
        for column in range(tl.program_id(1), classes.width, tl.num_programs(1)):
            found = tl.cast(SKIPPED, tl.int32)
            if (column <= walk.last) & (column > walk.last - walk.count):
                keys = (tl.arange(0, SIDE) + column * SIDE)[None, :]
                keep = mask(pairs_of(span, head, rows, keys), captured)
                kept = tl.sum(tl.sum(((rows < span.q_len) & (keys < span.k_len) & keep).to(tl.int32), 0), 0)
                size = tl.minimum(span.q_len - block * SIDE, SIDE) * tl.minimum(span.k_len - column * SIDE, SIDE)
                found = tl.where(kept == 0, SKIPPED, tl.where(kept == size, FULL, PARTIAL))
            tl.store(row + column, found.to(tl.int8))


def classify(problem: Problem, captured: tuple[torch.Tensor, ...], operands: Operands | None = None) -> torch.Tensor:
    """Tiles outside the band are skipped without evaluating the mask."""
    assert problem.mask is not None
    heads = problem.heads if problem.mask.reads("head") else 1
    if not problem.packed and not problem.mask.reads("batch"):
        problem = problem._replace(batch=1)
    seqs = sequences(problem, operands)
    batch = 1 if problem.packed else problem.batch
    rows = slot_count(problem, problem.queries, spec.MASK_BLOCK) // batch
    width = cdiv(_longest(problem, by_keys=True), spec.MASK_BLOCK)
    result = torch.empty(batch, heads, rows, width, dtype=torch.int8, device=problem.device)
    tiles = order(problem, seqs.cu_q, seqs.used_q, spec.MASK_BLOCK, heads)
    args = (classes_of(result), seqs, tiles, codegen.mask_function(problem.mask), tuple(map(table, captured)))
    launch(_classify, problem.device, (tiles.tickets, min(width, cdiv(2048, tiles.tickets))), args, Options(8))
    return result


def mask_tiles(problem: Problem, operands: Operands) -> torch.Tensor | None:
    if problem.mask is None or operands.mask_tiles is not None:
        return operands.mask_tiles
    return classify(problem, operands.captured, operands)


@triton.jit
def _list(
    lists: Lists,
    classes: Classes,
    seqs: Sequences,
    tiles: Order,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    BY_KEYS: tl.constexpr,
) -> None:
    batch, head, block = locate(tiles, tl.program_id(0), BLOCK)
    if block >= 0:
        span = span_of(seqs, batch)
        if BY_KEYS:
            span = transposed(span)
        walk = tile_walk(span, block, BLOCK, STEP)
        row = list_row(lists, batch, head, block, BLOCK)
        count = block * 0
        for start in range(0, walk.count, 128):
            steps = start + tl.arange(0, 128)
            blocks = walk.last - steps
            if BY_KEYS:
                rows, keys = blocks * STEP, block * BLOCK
            else:
                rows, keys = block * BLOCK, blocks * STEP
            exists = (steps < walk.count) & (blocks < lists.width - 1) & (keys // SIDE < classes.width)
            found = tl.load(class_row(classes, seqs, batch, head, rows) + keys // SIDE, exists, SKIPPED)
            visited = (found != SKIPPED).to(tl.int32)
            tl.store(row + count + tl.cumsum(visited, 0), 2 * blocks + (found != FULL).to(tl.int32), visited != 0)
            count += tl.sum(visited, 0)
        tl.store(row, count)


def tile_lists(
    problem: Problem, seqs: Sequences, tiles: torch.Tensor | None, block: int, step: int, *, by_keys: bool = False
) -> Lists:
    """Joins the classes with the band, for a kernel whose tile sides divide `MASK_BLOCK`."""
    if tiles is None:
        return Lists()
    batch, heads = tiles.shape[:2]
    if not problem.packed:
        problem = problem._replace(batch=batch)
    cu, used = (seqs.cu_k, seqs.used_k) if by_keys else (seqs.cu_q, seqs.used_q)
    rows = order(problem, cu, used, block, heads, by_keys=by_keys)
    width = 1 + cdiv(_longest(problem, not by_keys), step)
    entries = tiles.new_zeros(batch, heads, rows.tickets // (batch * heads), width, dtype=torch.int32)
    lists = Lists(entries, *_strides(entries), width, cu, rows.total)
    args = (lists, classes_of(tiles), seqs, rows, tl.constexpr(block), tl.constexpr(step), by_keys)
    launch(_list, problem.device, (rows.tickets, 1), args, Options(4))
    return lists
