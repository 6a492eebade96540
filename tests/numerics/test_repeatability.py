"""The same inputs give the same bits, from a bounded set of kernels."""

import math

import pytest
import torch
from support.accuracy import assert_identical
from support.check import check, front_door, run
from support.options import make_options, pack
from support.targets import HOPPER, TORCH, TRITON_ON_GPU, at_full_speed, gpu_kernels, on


def poison_free_memory(device):
    """Leaves NaN in the blocks that the allocator will hand out next."""
    sizes = [2**n for n in range(8, 25 if device == "cuda" else 20, 2)] * 3
    return len([torch.full((size,), math.nan, device=device) for size in sizes])


def assert_repeats(target, qkv, repeats, **options):
    d_out = torch.randn_like(qkv[0])
    first = run(front_door(target, d_out.ndim == 3), *qkv, d_out, **options)
    for repeat in range(repeats if target.device == "cuda" else 2):
        poison_free_memory(target.device)
        for name, result in run(front_door(target, d_out.ndim == 3), *qkv, d_out, **options).items():
            if name != "d_q" or options["deterministic"]:
                assert_identical(f"{name} of repeat {repeat}", result, first[name])
            else:  # summed in any order, so within a rounding
                torch.testing.assert_close(result, first[name], rtol=2**-6, atol=1e-4)


@pytest.mark.parametrize("deterministic", [False, True], ids=["default", "deterministic"])
@pytest.mark.parametrize("dim", [64, 128])
@at_full_speed
def test_no_races(target, dim, deterministic):
    heads = 16 if target.device == "cuda" else 2
    qkv = target.qkv(1100, 1100, heads=heads, kv_heads=heads // 2, dim=dim)
    assert_repeats(target, qkv, 200, causal=True, deterministic=deterministic)
    if deterministic:
        check(target, *qkv, causal=True, deterministic=True)


@pytest.mark.parametrize(("length", "dim"), [(2100, 64), (2100, 96), (1100, 192), (1100, 256)])
@on(HOPPER)
def test_no_races_in_the_other_tile_shapes(target, length, dim):
    qkv = target.qkv(length, length, heads=16, kv_heads=8, dim=dim)
    assert_repeats(target, qkv, 50, causal=True, deterministic=dim > 128)
    check(target, *qkv, causal=True)


@pytest.mark.parametrize("dim", [64, 128])
@on(HOPPER)
def test_no_races_in_a_window_with_keys_that_no_query_sees(target, dim):
    qkv = target.qkv(1500, 2300, heads=32, kv_heads=8, dim=dim)
    assert_repeats(target, qkv, 20, window=(300, 0), deterministic=False)
    check(target, *qkv, window=(300, 0))


@at_full_speed
def test_no_races_between_packed_sequences(target):
    lengths = [700, 3, 0, 129, 260, 64] * (4 if target.device == "cuda" else 1)
    qkv, offsets = pack(target, lengths, lengths)
    assert_repeats(target, qkv, 50, **offsets, causal=True, deterministic=False)


@on(TORCH, TRITON_ON_GPU)
def test_gradients_that_many_tiles_add_to_are_deterministic(target):
    options = make_options(["score", "sinks", "deterministic"], target, 3, 4, 500, 600)
    options["bias"] = target.randn(4, 1, 600, dtype=torch.float32).requires_grad_()
    qkv = target.qkv(500, 600, batch=3)
    check(target, *qkv, **options)
    assert_repeats(target, qkv, 20, **options)


@gpu_kernels
def test_new_lengths_and_captured_values_compile_nothing(target):
    from onchip.tile.launch import compile_count

    def call(queries, keys, batch):
        qkv = target.qkv(queries, keys, batch)
        check(target, *qkv, causal=True)
        check(target, *qkv, **make_options(["score"], target, batch, 4, queries, keys))

    for size in [(300, 400, 2), (3, 5, 1), (2048, 2048, 1)]:
        call(*size)
    before = compile_count()
    for size in [(1, 1, 1), (16, 32, 2), (17, 1, 3), (128, 256, 1), (255, 1000, 4), (1500, 1501, 1)]:
        call(*size)
    assert compile_count() == before
