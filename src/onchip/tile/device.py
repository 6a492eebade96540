"""What the tile tables need to know about a GPU."""

import functools
from typing import NamedTuple

import torch
from triton.runtime import driver

from onchip.tile.launch import offline_target


class Gpu(NamedTuple):
    capability: int  # 90 for an H100; 0 where the maker is not NVIDIA
    multiprocessors: int
    smem_bytes: int  # the most that one block may use


# Stand-ins for compiling with no GPU present, and for the interpreter.
ABSENT = {
    0: Gpu(0, 4, 64 << 10),
    75: Gpu(75, 40, 64 << 10),
    80: Gpu(80, 108, 163 << 10),
    89: Gpu(89, 128, 99 << 10),
    90: Gpu(90, 132, 227 << 10),
}


@functools.cache
def _query(device: torch.device) -> Gpu:
    if device.type == "cuda" and torch.version.hip is None:
        properties = torch.get_device_module(device).get_device_properties(device)
        capability = 10 * properties.major + properties.minor
        return Gpu(capability, properties.multi_processor_count, properties.shared_memory_per_block_optin)
    limits = driver.active.utils.get_device_properties(device.index or 0)
    return Gpu(0, limits["multiprocessor_count"], limits["max_shared_mem"])


def gpu(device: torch.device) -> Gpu:
    if device.type != "cpu":
        return _query(device)
    target = offline_target()
    return ABSENT[target.arch if target else 0]
