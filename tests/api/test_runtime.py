"""Backend choice, calls that the runtime answers itself, and `plan`."""

import math
import os
import subprocess
import sys
import types
import warnings

import pytest
import torch

import onchip
from onchip.api.lowering import lower
from onchip.backends import torch as torch_backend
from onchip.runtime import choice


def _forget_choices():
    for cached in (choice.choose, choice._missing_tool, choice._warn_once):
        cached.cache_clear()


@pytest.fixture
def picky(monkeypatch):
    """Stands in for both kernel backends: each declines the passes listed for it, and records the ones it runs."""
    state = types.SimpleNamespace(declined={"hopper": (), "triton": ()}, ran=[])

    def load(name):
        return types.SimpleNamespace(
            name=name,
            declines=lambda problem, stage: f"no {stage}" if stage in state.declined.get(name, ()) else None,
            forward=lambda *args: state.ran.append(name) or torch_backend.forward(*args),
        )

    monkeypatch.setattr(choice, "load", load)
    monkeypatch.setattr(choice.importlib.util, "find_spec", lambda name: True)
    monkeypatch.setenv("CC", "cc")
    _forget_choices()
    yield state
    _forget_choices()


def on_a_gpu(length=4):
    q = torch.ones(1, length, 2, 8)
    return lower(q, q, q)[0]._replace(device=torch.device("cuda:0"))


def test_each_pass_takes_the_fastest_backend_that_accepts(picky):
    picky.declined["hopper"] = ("backward_captured",)
    chosen = [choice.choose(on_a_gpu(), stage).name for stage in ("forward", "backward", "backward_captured")]
    assert chosen == ["hopper", "hopper", "triton"]


def test_cpu_tensors_go_to_torch_in_silence(picky):
    q = torch.ones(1, 4, 2, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        onchip.attention(q, q, q)
    assert picky.ran == ["torch"]


def test_nvidias_driver_needs_no_c_compiler(picky, monkeypatch):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "onchip.tile.nvidia", types.SimpleNamespace(drives=lambda device: True))
    assert choice.choose(on_a_gpu(), "forward").name == "hopper"


def test_falling_back_on_a_gpu_warns_once_and_says_why(picky, monkeypatch):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "onchip.tile.nvidia", types.SimpleNamespace(drives=lambda device: False))
    with pytest.warns(UserWarning, match="needs a C compiler") as caught:
        assert {choice.choose(on_a_gpu(length), "forward").name for length in (4, 5)} == {"torch"}
    assert len(caught) == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_a_forced_backend_refuses_the_backward_pass_before_the_forward_runs(picky, compiled):
    picky.declined["triton"] = ("backward_captured",)
    q, bias = torch.ones(1, 4, 2, 8), torch.zeros(4, 4, requires_grad=True)

    def attend(bias):
        return onchip.attention(q, q, q, bias=bias, backend="triton")

    with pytest.raises(ValueError, match="no backward_captured"):
        (torch.compile(attend, fullgraph=True, backend="eager") if compiled else attend)(bias)
    assert picky.ran == []
    with torch.no_grad():
        attend(bias)
    assert picky.ran == ["triton"]


def test_it_works_without_triton_and_imports_little():
    script = """
import sys
sys.modules["triton"] = None
import torch, onchip
q = torch.ones(1, 4, 2, 8, requires_grad=True)
onchip.attention(q, q, q, mask=lambda b, h, i, j: j <= i).sum().backward()
assert not {"torch._dynamo", "onchip.compat", "onchip.explainer", "onchip.parallel"} & set(sys.modules)
try:
    onchip.attention(q, q, q, backend="triton")
except ValueError as error:
    print(error)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert "Triton is not installed" in done.stdout, done.stderr


def test_the_lazy_names_resolve():
    assert all(callable(getattr(onchip, name)) for name in onchip.__all__)
    assert callable(onchip.parallel.attention) and callable(onchip.compat.sdpa.scaled_dot_product_attention)


def test_with_no_keys_only_owned_rows_get_the_sink():
    q, k, sinks = torch.ones(6, 1, 8), torch.ones(0, 1, 8), torch.tensor([2.0], requires_grad=True)
    offsets, used = torch.tensor([1, 1, 4, 5]), torch.tensor([0, 2, 1])
    out, lse = onchip.attention_varlen(q, k, k, offsets, 0 * offsets, seqused_q=used, sinks=sinks, return_lse=True)
    assert lse.tolist() == [[-math.inf, 2, 2, -math.inf, 2, -math.inf]] and not out.any()
    assert torch.autograd.grad(lse, sinks, torch.ones_like(lse))[0].item() == 3


def test_a_call_with_no_queries_still_appends():
    cache, new = torch.zeros(2, 1, 4, 2, 8), torch.randn(2, 1, 2, 2, 8)
    out = onchip.attention_with_cache(torch.ones(1, 0, 4, 8), *cache, 1, k=new[0], v=new[1])
    assert out.shape == (1, 0, 4, 8) and torch.equal(cache[:, :, 1:3], new)


def test_meta_tensors_give_shapes():
    q, v = torch.empty(2, 5, 4, 8, device="meta"), torch.empty(2, 5, 4, 6, device="meta")
    out, lse = onchip.attention(q, q, v, causal=True, dropout=0.1, return_lse=True)
    assert (out.shape, lse.shape, out.is_meta) == ((2, 5, 4, 6), (2, 4, 5), True)


def test_deterministic_follows_torch():
    q = torch.ones(1, 4, 2, 8)
    assert not lower(q, q, q)[0].deterministic
    torch.use_deterministic_algorithms(True)
    try:
        assert lower(q, q, q)[0].deterministic and not lower(q, q, q, deterministic=False)[0].deterministic
    finally:
        torch.use_deterministic_algorithms(False)


def test_plan_counts_the_work_and_draws_nothing():
    q, state = torch.empty(2, 2048, 3, 16), torch.get_rng_state()
    full, causal = onchip.plan(q, q, q, dropout=0.1), onchip.plan(q, q, q, causal=True)
    assert full.forward.flops == 4 * 2 * 3 * 2048**2 * 16 and full.backward.flops == 2.5 * full.forward.flops
    assert causal.forward.flops == 4 * 2 * 3 * (2048 * 2049 // 2) * 16
    assert full.forward.tiles.skipped == 0 < causal.forward.tiles.skipped
    assert onchip.plan(q, q, q, mask=lambda b, h, i, j: h == 0).forward.flops == full.forward.flops // 3
    assert full.backend == "torch" and "hopper declined" in str(full)
    assert torch.equal(state, torch.get_rng_state())
