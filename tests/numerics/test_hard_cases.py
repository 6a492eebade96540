"""Small inputs on which attention kernels are known to go wrong."""

import math

import pytest
import torch
from support.accuracy import assert_identical
from support.check import check, front_door, run
from support.options import learned
from support.targets import HOPPER, TORCH, TRITON, TRITON_ON_GPU, at_full_speed, every_backend, gpu_kernels, on, variant


@every_backend
def test_rows_that_see_nothing(target):
    q, k, v = target.qkv(5, 2)
    results = check(target, q, k, v, causal=True)
    assert not results["out"][:, :3].any() and not results["d_q"][:, :3].any()
    assert (results["lse"][..., :3] == -math.inf).all()
    torch.testing.assert_close(results["out"][:, 3], v[:, 0].repeat_interleave(2, 1))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
@every_backend
def test_nothing_to_attend(target, batch, queries, keys):
    results = check(target, *target.qkv(queries, keys, batch), causal=True)
    assert not any(results[name].any() for name in ("out", "d_q", "d_k", "d_v"))


@every_backend
def test_garbage_past_the_end_of_a_view(target):
    length = target.length(205)
    whole = [*target.qkv(length + 60, length + 60), target.randn(2, length + 60, 4, 64)]
    for x in whole:
        x[:, length:] = math.nan
    q, k, v, d_out = (x[:, :length] for x in whole)
    check(target, q, k, v, d_out=d_out)


@every_backend
def test_a_nan_query_spoils_its_own_row_only(target):
    q, k, v = target.qkv(6, 3)
    q[1, 2, 3, 5] = math.nan
    results = check(target, q, k, v, nan_ok=True)
    assert results["out"][1, 2, 3].isnan().all() and results["lse"][1, 3, 2].isnan()
    assert results["out"].isnan().sum() == results["d_q"].isnan().sum() == 64


@pytest.mark.parametrize("level", [-120.0, -1e5])
@every_backend
def test_very_low_scores_are_not_taken_for_hidden(target, level):
    q, k, v = target.qkv(33, 129, batch=1)
    q[..., 0], k[..., 0] = 8 * level, 1
    check(target, q, k, v)
    q[..., 1:] = 0  # equal scores, where the plain formula is a sharp yardstick in any dtype
    check(target, q, k, v, backward=False)


@pytest.mark.parametrize("dim", [64, 128])
@on(TORCH, TRITON_ON_GPU, HOPPER, variant(HOPPER, torch.float16))
def test_scores_that_climb_and_fall_along_the_keys(target, dim):
    """From one tile to the next, a row's maximum moves by anything from nothing to far beyond the exponent's range."""
    q, k, v = target.qkv(1100, 1100, batch=1, heads=2, kv_heads=1, dim=dim)
    before = front_door(target)(q, k * (torch.arange(dim, device=k.device) > 0), v)[0]
    k[..., 0] = torch.arange(1100, device=k.device)[:, None] // 100
    q[:, :, 0, 0] = torch.logspace(0, 3.3, 1100, device=q.device) * torch.randn(1100, device=q.device).sign()
    q[:, ::5, :, 0] = 0
    assert_identical("the rows that stay level", check(target, q, k, v)["out"][:, ::5], before[:, ::5])
    check(target, q, k, v, window=(500, 100), backward=False)


@pytest.mark.parametrize("scale", [0.0, -0.5])
@every_backend
def test_odd_scales(target, scale):
    length = target.length(300)
    check(target, *target.qkv(length, length, batch=1), causal=True, scale=scale)


@every_backend
def test_a_bias_of_the_lowest_finite_number(target):
    q, k, v = target.qkv(2, 8)
    bias = torch.full((2, 4, 2, 8), torch.finfo(target.dtype).min, dtype=target.dtype, device=target.device)
    results = check(target, q, k, v, bias=learned(target, bias), d_out=torch.ones_like(q))
    # Two rows of two heads each give every key an eighth.
    torch.testing.assert_close(results["d_v"], torch.full_like(v, 4 / 8))


@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "rows"])
@every_backend
def test_offsets_beyond_32_bits(target, axis):
    memory = torch.empty(2**31 + 2**14, dtype=target.dtype, device=target.device)

    def spread(x, start):
        strides = [256, 256, 64, 1]
        strides[axis] = 2**30
        return memory.as_strided(x.shape, strides, start).copy_(x)

    tensors = [*target.qkv(3, 3, batch=3), target.randn(3, 3, 4, 64)]
    q, k, v, d_out = (spread(x, 1024 * n) for n, x in enumerate(tensors))
    check(target, q, k, v, d_out=d_out)


@at_full_speed
def test_a_batch_beyond_the_grid_limit(target):
    check(target, *target.qkv(2, 2, batch=65536, heads=2, kv_heads=1, dim=4 if target.device == "cpu" else 64))


LAYOUTS = {
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "tokens first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "dim first": lambda x: x.transpose(1, 3).contiguous().transpose(1, 3),
    "odd offset": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x),
    "last stride 2": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "part of a fused projection": lambda x: torch.cat([x * math.nan, x], 2)[:, :, x.shape[2] :],
    "shared by the batch": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@every_backend
def test_layouts(target, layout):
    queries = target.length(150)
    q, k, v, d_out = map(layout, [*target.qkv(queries, target.length(270)), target.randn(2, queries, 4, 64)])
    check(target, q, k, v, d_out=d_out, causal=True)


@pytest.mark.parametrize("window", [(1, 2**31 - 1), (2**31 - 1, 2**31 - 1), (2**62, 0), (0, 0)], ids=str)
@every_backend
def test_window_arithmetic(target, window):
    check(target, *target.qkv(9, 3), window=window)


@pytest.mark.parametrize("weight_of_out", [0.0, 1.0])
@every_backend
def test_gradients_expanded_from_scalars_reach_through_the_lse(target, weight_of_out):
    q, k, v = target.qkv(target.length(260), target.length(200))
    d_lse = torch.ones((), device=target.device).expand(2, 4, q.shape[1])
    check(target, q, k, v, causal=True, d_out=q.new_full((), weight_of_out).expand_as(q), d_lse=d_lse)


@on(TORCH, TRITON)
def test_only_the_bias_needs_a_gradient(target):
    q, k, v = target.qkv(20, 30)
    bias, d_out = target.randn(2, 4, 20, 30).requires_grad_(), torch.randn_like(q)
    front_door(target)(q, k, v, bias=bias)[0].backward(d_out)
    assert_identical("d_bias", bias.grad, check(target, q, k, v, bias=bias, d_out=d_out)["d_bias"])


@every_backend
def test_softcap_does_not_bring_back_future_keys(target):
    q, k, _ = target.qkv(64, 64)
    identity = torch.eye(64, dtype=target.dtype, device=target.device)[:, None].repeat(2, 1, 2, 1)
    weights = check(target, 10 * q, k, identity, causal=True, softcap=1.0)["out"].transpose(1, 2)
    assert not weights.triu(1).any()


@every_backend
def test_a_sink_counts_once_and_is_the_lse_of_an_empty_row(target):
    q, k, v = target.qkv(5, 3)
    sinks = torch.zeros(4, device=target.device, requires_grad=True)
    results = check(target, 0 * q, k, torch.ones_like(v), sinks=sinks, causal=True)
    expected = torch.tensor([0, 0, 1 / 2, 2 / 3, 3 / 4]).to(q)[:, None, None].expand_as(q)
    torch.testing.assert_close(results["out"], expected)
    assert not results["lse"][..., :2].any()


@every_backend
def test_sinks_far_from_the_scores(target):
    sinks = torch.tensor([-1e4, 90.0, -math.inf, 3.0], device=target.device, requires_grad=True)
    check(target, *target.qkv(target.length(200), target.length(150)), sinks=sinks, causal=True)


@gpu_kernels
def test_inputs_made_on_a_busy_side_stream(target):
    q, k, v = target.qkv(300, 300)
    d_out, late = torch.randn_like(q), torch.full_like(q, math.nan)
    expected = run(front_door(target), q, k, v, d_out, causal=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        results = run(front_door(target), late.copy_(q), k, v, d_out, causal=True)
    torch.cuda.synchronize()
    for name in ("out", "lse", "d_k", "d_v"):
        assert_identical(name, results[name], expected[name])


@gpu_kernels
def test_a_gpu_that_is_not_the_current_one(target):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    other = target._replace(device="cuda:1")
    check(other, *other.qkv(300, 300), causal=True)
