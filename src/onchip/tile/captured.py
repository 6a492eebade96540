"""Tensors that mask and score programs index, and the sums that make their gradients."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from onchip.tile import Value
from onchip.tile.arguments import ONE, Int8x, Wide, Wide8


class Table(NamedTuple):
    base: Value
    sizes: Value
    strides: Value


class Target(NamedTuple):
    """Where a captured tensor's gradient is summed."""

    sums: Value  # a Table
    shifter: Value  # see `accumulate`
    magnitudes: Value  # constant: sum absolute values


def table(x: torch.Tensor) -> Table:
    """Rows are either all aligned, so that neighbouring keys load together, or not: two kernels at most."""
    if x.numel() == 0:  # a clamped index still reads one element
        x = x.new_zeros((1,) * x.dim())
    sizes, strides = tuple(x.shape), x.stride()
    if not sizes or strides[-1] != 1:
        return Table(x, sizes, tuple(map(Wide, strides)))
    if len(sizes) == 1 or any(step % 8 for step in (sizes[-1], *strides[:-1])):
        return Table(x, sizes, (*map(Wide, strides[:-1]), ONE))
    return Table(x, (*sizes[:-1], Int8x(sizes[-1])), (*map(Wide8, strides[:-1]), ONE))


def shifter(magnitudes: torch.Tensor) -> torch.Tensor:
    """For each element, a float64 so large that adding it rounds a term to 2^-50 of the terms' total."""
    _, exponent = torch.frexp(magnitudes * 1.1)  # off the powers of two, where exact totals gather
    return torch.ldexp(torch.full_like(magnitudes, 6.0), exponent)


@triton.jit
def accumulate(target: Target, offset: tl.tensor, inside: tl.tensor, d_scores: tl.tensor, slope: tl.tensor) -> None:
    """Adds a tile's share of the gradient, first summed along the axes that `offset` does not vary on.

    With a shifter, terms are rounded to a grid on which float64 addition is exact, so the order in
    which the atomic additions land cannot change the sum.
    """
    terms = tl.where(d_scores == 0, 0.0, d_scores * slope)
    if len(offset.shape) == 0:
        terms = tl.sum(tl.sum(terms, 1), 0)
    else:
        if offset.shape[0] == 1:
            terms = tl.sum(terms, 0)[None, :]
        if offset.shape[1] == 1:
            terms = tl.sum(terms, 1)[:, None]
    inside = tl.where(inside, terms, 0.0) != 0
    terms = terms.to(target.sums.base.dtype.element_ty)
    if target.magnitudes:
        terms = tl.abs(terms)
    if target.shifter is not None:
        shift = tl.load(target.shifter + offset, inside, 0.0)
        terms = (terms + shift) - shift
    tl.atomic_add(target.sums.base + offset, terms, inside, sem="relaxed")
