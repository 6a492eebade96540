"""Notes the allocations, operators and launches of one pass, as steps that can be taken again."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onchip.tile.arguments import Repeat, Slot, map_tensors

_LAYOUT_QUERIES = frozenset(["__get__", "data_ptr", "dim", "element_size", "numel", "storage_offset", "stride"])
_ALLOCATIONS = frozenset(["empty", "empty_like", "new_empty"])
_VIEWS = frozenset(["view", "unflatten"])  # which start where their base does
_empty_cuda = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)  # type: ignore[attr-defined]


class _Step(NamedTuple):
    run: Callable[..., Any]  # takes the stream and the tensors, and returns the tensor that it makes
    makes: int | None
    reads: list[int]
    optional: bool = False  # a view, which only operators and results need: launches take its address


class Recording:
    """The steps that are needed, each followed by letting go of the tensors that no later one uses."""

    def __init__(self, steps: list[_Step], count: int, inputs: int, kind: Any, results: list[Any]) -> None:
        self.kind, self.results, self.blanks = kind, results, [None] * (count - inputs + 1)
        self.steps: list[tuple[Callable[..., Any], int, list[int]]] = []
        needed = {x for x in results if type(x) is int}
        for run, makes, reads, optional in reversed(steps):
            if not optional or makes in needed:
                done = [x for x in {*reads} - needed if x >= inputs]
                self.steps.insert(0, (run, -1 if makes is None else makes, done))
                needed.update(reads)

    def replay(self, tensors: list[Any], stream: int) -> Any:
        tensors += self.blanks
        for run, makes, done in self.steps:
            tensors[makes] = run(stream, tensors)
            for number in done:
                tensors[number] = None
        return self.kind(*[tensors[x] if type(x) is int else x for x in self.results])


def _allocation(like: Tensor) -> Callable[..., Tensor]:
    """Inductor's allocator skips the dispatcher, which costs more than the allocation does."""
    shape, strides, dtype, device = tuple(like.shape), like.stride(), like.dtype, like.device
    if like.is_cuda and _empty_cuda:
        return lambda stream, tensors: _empty_cuda(shape, strides, dtype)
    return lambda stream, tensors: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _operator(func: Any, source: list[int], args: Any, kwargs: Any, stream: int, tensors: list[Tensor]) -> Any:
    return func(*[tensors[number] for number in source], *args, **kwargs)


def _holds_tensor(arg: Any) -> bool:
    return any(map(_holds_tensor, arg)) if isinstance(arg, tuple | list) else isinstance(arg, Tensor)


class Recorder(TorchFunctionMode):
    """Numbers the tensors of one pass, inputs first. It keeps none alive, or the pass would need more memory."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.inputs, self.tensors = len(inputs), [weakref.ref(x) for x in inputs]
        self.viewed: dict[int, int] = {}  # each view's base
        self.steps: list[_Step] = []
        self.usable = True

    def _number(self, x: Tensor) -> int:
        number = next((at for at, known in enumerate(self.tensors) if known() is x), None)
        self.usable &= number is not None
        return number or 0

    def _base(self, number: int) -> int:
        return self.viewed.get(number, number)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, number = kwargs or {}, len(self.tensors)
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor):
            self.usable &= func.__name__ in _LAYOUT_QUERIES
            return result
        if func.__name__ in _ALLOCATIONS:
            self.steps.append(_Step(_allocation(result), number, []))
        else:
            source, rest = ([self._number(args[0])], args[1:]) if isinstance(args[0], Tensor) else ([], args)
            self.usable &= not _holds_tensor((rest, *kwargs.values()))
            if is_view := func.__name__ in _VIEWS:
                self.viewed[number] = self._base(source[0])
            self.steps.append(_Step(functools.partial(_operator, func, source, rest, kwargs), number, source, is_view))
        self.tensors.append(weakref.ref(result))
        return result

    def launched(self, prepare: Callable[[Any], Repeat], args: tuple[Any, ...]) -> None:
        reads = []

        def slot(x: Tensor) -> Slot:
            reads.append(self._base(self._number(x)))
            return Slot(reads[-1], x.dtype, tuple(x.shape), x.stride())

        self.steps.append(_Step(prepare(map_tensors(args, slot)), None, reads))

    def recording(self, results: Any) -> Recording | None:
        """None if the pass did something that steps cannot express."""
        numbers = [self._number(x) if isinstance(x, Tensor) else x for x in results]
        if self.usable and all(isinstance(x, Tensor) or x is None or x == () for x in results):
            return Recording(self.steps, len(self.tensors), self.inputs, type(results), numbers)
        return None
