"""Which backend runs each pass."""

import functools
import importlib
import importlib.util
import os
import shutil
import warnings
from typing import cast

import torch

from onchip.spec.backend import Backend, Pass
from onchip.spec.problem import Problem

BACKENDS = ("hopper", "triton", "torch")  # fastest first
_TRITON_DEVICES = ("cuda", "xpu")
_PASS_WORDS = {
    "forward": "forward pass",
    "backward": "backward pass",
    "backward_captured": "backward pass (with gradients for a bias or captured tensors)",
    "cached": "cached pass",
}


def load(name: str) -> Backend:
    """Imported on first use, so that Triton is needed only by those who run it."""
    return cast(Backend, importlib.import_module(f"onchip.backends.{name}"))


@functools.cache
def _missing_tool(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    if device.type not in _TRITON_DEVICES or os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"):
        return None
    from onchip.tile.nvidia import drives

    if not drives(device):
        return "Triton needs a C compiler for its launchers and found none; install gcc or clang, or set CC"
    return None


def declines(name: str, problem: Problem, stage: Pass) -> str | None:
    """Why the backend called `name` cannot run the pass, or None if it can."""
    if name == "hopper" and problem.device.type != "cuda":
        return f"it needs an H100 or H200, and the tensors are on {problem.device}"
    if name != "torch" and (missing := _missing_tool(problem.device)):
        return missing
    try:
        backend = load(name)
    except ImportError as error:
        return f"it could not be imported ({error})"
    return backend.declines(problem, stage)


def survey(problem: Problem, stage: Pass, forced: str | None = None) -> tuple[str, dict[str, str]]:
    """The backend for a pass, and why each faster one was passed over."""
    declined: dict[str, str] = {}
    for name in (forced,) if forced else BACKENDS:
        if name == "triton" and not forced and problem.device.type not in _TRITON_DEVICES:
            declined[name] = f"it needs a GPU that Triton supports, and the tensors are on {problem.device}"
        elif reason := declines(name, problem, stage):
            declined[name] = reason
        else:
            return name, declined
    if forced:
        raise ValueError(
            f"backend={forced!r} cannot run this {_PASS_WORDS[stage]}: {declined[forced]}. "
            "Leave backend=None to take the fastest that can"
        )
    reasons = "; ".join(f"{name}: {reason}" for name, reason in declined.items())
    raise ValueError(f"no backend can run this {_PASS_WORDS[stage]}. {reasons}")


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"onchip is using its slow `torch` backend on a GPU, as `triton` declined: {reason}", stacklevel=2)


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, stage: Pass, forced: str | None = None) -> Backend:
    name, declined = survey(problem, stage, forced)
    if name == "torch" and not forced and problem.device.type in _TRITON_DEVICES:
        _warn_once(declined["triton"])
    return load(name)
