"""The frozen, hashable, tensor-free description of one attention call."""

from typing import NamedTuple

import torch

from onchip.spec.program import Program


class Band(NamedTuple):
    """Keeps `-left <= key - query - q_offset <= right`. Causal is `right = 0`.

    None leaves a side unbounded. A `q_offset` of None is each sequence's `keys - queries`.
    The numbers may be of any size: a backend with narrow integers clamps them itself.
    """

    left: int | None = None
    right: int | None = None
    q_offset: int | None = None

    @property
    def keeps_all(self) -> bool:
        return self.left is None and self.right is None


class Problem(NamedTuple):
    """Sizes and options. `batch` counts sequences.

    When `packed`, `queries` and `keys` count the tokens of all sequences together. With a cache,
    `keys` is instead the number of slots that one sequence can address.
    """

    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    dtype: torch.dtype
    device: torch.device
    scale: float
    band: Band = Band()
    packed: bool = False
    max_queries: int | None = None  # the caller's bounds on one packed sequence, if given
    max_keys: int | None = None
    mask: Program | None = None  # returns a bool; True keeps
    score: Program | None = None  # softcap, ALiBi, bias and the user's function, composed
    dropout: float = 0.0
    deterministic: bool = False  # with a cache: batch-invariant
    float32_results: bool = False  # out, dq, dk and dv are left unrounded, to be summed further
    fp8_cache: bool = False

    @property
    def group(self) -> int:
        """Query heads for each key head."""
        return self.heads // self.kv_heads

    @property
    def result_dtype(self) -> torch.dtype:
        return self.stats_dtype if self.float32_results else self.dtype

    @property
    def stats_dtype(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    def sums_dtype(self, elements: int) -> torch.dtype:
        """For a captured tensor's gradient. A small one sums too many terms for float32 to match float32 inputs."""
        wider = self.dtype == torch.float32 and elements <= 1 << 16 and self.device.type in ("cpu", "cuda")
        return torch.float64 if wider else self.stats_dtype

    @property
    def stats_shape(self) -> tuple[int, ...]:
        return (self.heads, self.queries) if self.packed else (self.batch, self.heads, self.queries)

    @property
    def keeps_residual(self) -> bool:
        """Whether rounding the LSE could lose more than rounding the inputs did.

        A row of scores at `finfo.min` has an LSE of `finfo.min` however many keys it sees.
        """
        return self.score is not None or self.dtype.itemsize > 2
