"""Where a cached sequence's keys live. No index held on the device is trusted."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from onchip.spec.operands import Cache
from onchip.spec.problem import Problem
from onchip.tile import Value
from onchip.tile.arguments import ONE, Wide
from onchip.tile.sequences import Sequences, Span, extent, resolve
from onchip.tile.views import stride


class Pages(NamedTuple):
    """A dense cache has no table: it is one page for each row."""

    seqlens: Value
    table: Value
    rows: Value
    left_pad: Value
    table_width: Value
    row_count: Value
    page_count: Value
    page_size: Value  # constant, with a table
    appended: Value  # new tokens for each sequence; when packed, for each query


class Store(NamedTuple):
    """The keys or the values, with any strides, since a cache is never copied."""

    base: Value
    page_stride: Value
    slot_stride: Value
    head_stride: Value
    dim_stride: Value
    scales: Value


def pages_of(problem: Problem, store: torch.Tensor, cache: Cache) -> Pages:
    table, count = cache.page_table, store.shape[0]
    appended = 0 if cache.new_k is None else 1 if problem.packed else cache.new_k.shape[1]
    row_count, width = (count, 1) if table is None else table.shape
    size = None if table is None else tl.constexpr(store.shape[1])
    return Pages(cache.seqlens, table, cache.rows, cache.left_pad, width, row_count, count, size, appended)


def store_of(x: torch.Tensor, scales: torch.Tensor | None) -> Store:
    page, slot, head = (stride(step, x.element_size()) for step in x.stride()[:3])
    return Store(x, page, slot, head, ONE if x.stride(3) == 1 else Wide(x.stride(3)), scales)


@triton.jit
def home_row(pages: Pages, batch: tl.tensor) -> tl.tensor:
    """The row of the table, or of a dense cache; -1 if there is none such."""
    row = batch
    if pages.rows is not None:
        row = tl.load(pages.rows + batch)
    return tl.where((row >= 0) & (row < pages.row_count), row, -1)


@triton.jit
def filled(seqs: Sequences, pages: Pages, batch: tl.tensor) -> tl.tensor:
    """The slot where the sequence's new tokens go."""
    return tl.minimum(tl.maximum(tl.load(pages.seqlens + batch), 0), seqs.keys)


@triton.jit
def cached_span(seqs: Sequences, pages: Pages, batch: tl.tensor) -> Span:
    """The sequence after the append. `k_start` is the slot of its first key."""
    q_start, q_len = extent(seqs.cu_q, seqs.used_q, batch, seqs.queries)
    appended = pages.appended
    if seqs.cu_q is not None:
        appended *= q_len
    end = tl.minimum(filled(seqs, pages, batch) + appended, seqs.keys)
    k_start = batch * 0
    if pages.left_pad is not None:
        k_start = tl.minimum(tl.maximum(tl.load(pages.left_pad + batch), 0), seqs.keys)
    k_len = tl.where(home_row(pages, batch) >= 0, tl.maximum(end - k_start, 0), 0)
    return resolve(seqs, batch, q_start, q_len, k_start, k_len)


@triton.jit
def find(pages: Pages, row: tl.tensor, slots: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each slot's page, its place there, and whether it is wanted and exists."""
    page, place = row, slots
    if pages.table is not None:
        index = slots.to(tl.uint32) // pages.page_size
        place = slots - index.to(tl.int32) * pages.page_size
        page = tl.load(pages.table + row.to(tl.int64) * pages.table_width + index, wanted, -1)
        wanted = (page >= 0) & (page < pages.page_count)
    return page, place, wanted


@triton.jit
def slot_address(store: Store, page: tl.tensor, place: tl.tensor, head: tl.tensor) -> tl.tensor:
    start = store.base + head.to(tl.int64) * store.head_stride
    return start + (page.to(tl.int64) * store.page_stride + place.to(tl.int64) * store.slot_stride)
