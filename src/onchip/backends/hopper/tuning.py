"""Tile shapes as data, measured on an H100."""

import functools
from dataclasses import dataclass

from onchip.spec.problem import Problem
from onchip.tile.views import cdiv, padded

# With fewer queries, tiles of 192 overhang the end by too much. A diagonal doubles the number.
_LONG = 1024


def _trimmed(dim: int) -> bool:
    """Whether the last 32 of 128 columns would be padding, which the products then leave out."""
    return 64 < dim <= 96


@dataclass(frozen=True)
class Forward:
    warpgroups: int  # of 64 queries each
    step: int
    stages: int
    q_stages: int
    staged_out: bool  # results leave through shared memory and the TMA unit
    width: int
    value_width: int
    value_dim: int
    turns: bool = False  # warpgroups take turns on the tensor cores

    @property
    def block(self) -> int:
        return 64 * self.warpgroups


@dataclass(frozen=True)
class Backward:
    """A block holds 128 keys, 64 for each of two warpgroups, and streams `step` queries at a time."""

    step: int
    stages: int
    kv_stages: int
    width: int
    dim: int
    value_dim: int
    early_dv: bool = False  # dv starts before the score gradient, which then takes the rounded weights
    staged_out: bool = False  # dk and dv leave through shared memory and the TMA unit; needs a third `kv_stages`

    @property
    def trims_keys(self) -> bool:
        return _trimmed(self.dim)

    @property
    def trims_values(self) -> bool:
        return _trimmed(self.value_dim)

    @property
    def pieces(self) -> tuple[int, int]:
        """Each warpgroup computes a piece of a step's dq, as 64 rows of this many columns."""
        half = self.step * self.width // 128
        return half, 32 if self.trims_keys else half


@dataclass(frozen=True)
class Wide:
    """One launch of the backward pass for wide heads."""

    by_keys: bool
    sums_main: bool  # dk if `by_keys`, else dq
    sums_values: bool
    stages: int
    value_stages: int
    width: int
    value_width: int
    dim: int
    value_dim: int
    step: int = 64


@functools.cache
def _forward(dim: int, value_dim: int, plain_and_long: bool, rounded: bool) -> Forward:
    width, value_width = 96 if _trimmed(dim) else 64 * cdiv(dim, 64), padded(value_dim, 64)
    widths = width, value_width, value_dim
    if width + value_width > 320 or value_width == 256:
        return Forward(2, 64, 2, 1, False, *widths)
    if width > 128:
        return Forward(2, 128, 2, 1, False, *widths)
    if max(width, value_width) == 64 and plain_and_long:  # bound by the softmax, which a third warpgroup keeps busy
        return Forward(3, 128, 3, 2, rounded, *widths, turns=True)
    return Forward(2, 128, 3 if max(width, value_width) == 64 else 2, 2, rounded, *widths)


@functools.cache
def _wide(dim: int, value_dim: int, plain: bool) -> tuple[Wide, ...]:
    width, value_width = 64 * cdiv(dim, 64), 64 * cdiv(value_dim, 64)

    def one(by_keys: bool, main: bool, values: bool) -> Wide:
        spare = 7 * 256 - 2 * (width + main * value_width)  # 224 KB, in columns of 64 rows
        stages = min(3, spare // (width + value_width))
        return Wide(by_keys, main, values, max(stages, 2), stages, width, value_width, dim, value_dim)

    if plain and width + value_width <= 320:
        return one(True, True, True), one(False, True, False)
    return one(True, False, True), one(True, True, False), one(False, True, False)


@functools.cache
def _backward(dim: int, value_dim: int, plain: bool) -> Backward:
    if max(dim, value_dim) > 64:
        return Backward(64, 2, 3 if plain else 2, 128, dim, value_dim, staged_out=plain)
    return Backward(128 if plain else 64, 2, 4, 64, dim, value_dim, early_dv=plain, staged_out=plain)


def _is_plain(problem: Problem) -> bool:
    """Programs and dropout need registers that the largest tiles do not leave."""
    return problem.mask is None and problem.score is None and not problem.dropout


def forward_config(problem: Problem, cached: bool = False) -> Forward:
    """A cache gets one tile whatever the lengths, so that batch invariance holds and nothing recompiles."""
    fewest = _LONG * (1 if problem.band.keeps_all else 2) * (problem.batch if problem.packed else 1)
    long = cached or problem.queries >= fewest
    return _forward(problem.dim, problem.value_dim, long and _is_plain(problem), not problem.float32_results)


def backward_config(problem: Problem) -> Backward:
    return _backward(problem.dim, problem.value_dim, _is_plain(problem))


def wide_configs(problem: Problem) -> tuple[Wide, ...]:
    """The launches of the backward pass if the heads are wide, or else none."""
    if max(problem.dim, problem.value_dim) <= 128:
        return ()
    return _wide(problem.dim, problem.value_dim, _is_plain(problem))
