"""The H100 and H200 backend: Gluon kernels with TMA, warpgroup MMA and warp specialisation."""

import torch

from onchip.backends.hopper.backward import backward
from onchip.backends.hopper.forward import cached, forward
from onchip.backends.hopper.routes import BLOCK
from onchip.backends.hopper.tuning import Backward, Wide, backward_config, forward_config, wide_configs
from onchip.spec.backend import Pass, Tiles
from onchip.spec.problem import Problem
from onchip.tile.device import gpu
from onchip.tile.launch import INTERPRETED
from onchip.tile.mask_tiles import classify
from onchip.tile.sequences import too_long

__all__ = ["backward", "cached", "classify", "declines", "forward", "plan"]


def declines(problem: Problem, stage: Pass) -> str | None:
    if INTERPRETED:
        return "Triton's interpreter cannot run Gluon kernels"
    if gpu(problem.device).capability != 90:
        return "it needs an H100 or H200 (compute capability 9.0)"
    if problem.dtype not in (torch.float16, torch.bfloat16):
        return f"it takes float16 or bfloat16, not {problem.dtype}"
    for dim in problem.dim, problem.value_dim:
        if dim % 8 or dim > 256:
            return f"it takes head dims that are multiples of 8 up to 256, not {dim}"
    if stage == "backward_captured":
        return "it has no gradients for a bias or captured tensors"
    if stage == "cached" and (problem.fp8_cache or problem.mask):
        return "it leaves fp8 caches, and masks over a cache, to the split-key kernels"
    return too_long(problem)


def plan(problem: Problem, stage: Pass) -> Tiles:
    if stage in ("forward", "cached"):
        config = forward_config(problem, cached=stage == "cached")
        return Tiles(config.block, config.step, config.stages)
    wide = wide_configs(problem)
    streamed: Wide | Backward = wide[0] if wide else backward_config(problem)
    return Tiles(streamed.step, BLOCK.value, streamed.stages)
