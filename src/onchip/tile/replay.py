"""Repeats a pass from a recording, which costs the host a fraction of working it out again.

A pass reads its tensors' layouts but never their values. So calls that agree on the `Problem` and
the layouts make the same allocations and launches, at other addresses. The second such call is
recorded, and later ones are replayed. Whatever a recording cannot express leaves the pass as it was.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

from onchip.spec.problem import Problem
from onchip.tile import launch
from onchip.tile.recording import Recorder, Recording

Pass = TypeVar("Pass", bound=Callable[..., Any])

_KEPT = 256  # recordings for each pass
_SEEN_ONCE, _UNUSABLE = object(), object()


def _describe(args: Any, tensors: list[Tensor], key: list[Any]) -> list[Tensor]:
    """Adds the tensors in `args` to `tensors`, and all else about `args` to `key`."""
    for arg in args:
        if arg is None:
            key.append(None)
        elif isinstance(arg, Tensor):
            tensors.append(arg)
            key += (arg.shape, arg.stride(), arg.dtype)
        elif arg != () and isinstance(arg, (tuple, list)):
            key.append(len(arg))
            _describe(arg, tensors, key)
        else:
            key.append(arg)
    return tensors


def replayed(run: Pass) -> Pass:
    """Wraps a pass that takes a `Problem` and then records of tensors, and returns one record."""
    recordings: dict[tuple[Any, ...], object] = {}

    @functools.wraps(run)
    def wrapper(problem: Problem, *args: Any) -> Any:
        stream = launch.stream_if_current(problem.device)
        if stream is None:
            return run(problem, *args)
        parts: list[Any] = [problem]
        tensors = _describe(args, [], parts)
        addresses = [x.data_ptr() for x in tensors]
        key = (*parts, *[16 * addresses.index(x) + x % 16 for x in addresses])  # aliases and alignment

        known = recordings.get(key)
        if isinstance(known, Recording):
            return known.replay(tensors, stream)
        if known is _SEEN_ONCE:
            with Recorder(tensors) as recorder, launch.observed_by(recorder.launched):
                results = run(problem, *args)
            recordings[key] = recorder.recording(results) or _UNUSABLE
            return results
        if known is None:
            if len(recordings) >= _KEPT:
                recordings.clear()
            recordings[key] = _SEEN_ONCE
        return run(problem, *args)

    return cast(Pass, wrapper)
