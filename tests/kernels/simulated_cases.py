"""The hopper kernels against float64, in the simulator. `test_simulated.py` runs this in a process of its own."""

import importlib
import math

import torch
from support import gluon_simulator
from support.check import check
from support.serving import Step
from support.targets import Target

gluon_simulator.install()
TARGET = Target("hopper", "cpu", torch.float16)


def test_causal_with_tails_and_rows_that_see_nothing():
    check(TARGET, *TARGET.qkv(300, 170, batch=1, heads=2, kv_heads=1, dim=128), causal=True)


def test_a_deterministic_window_on_padded_dims():
    q, k, v = TARGET.qkv(260, 400, batch=1, heads=2, kv_heads=2, dim=48, value_dim=40)
    check(TARGET, q, k, v, window=(150, 30), deterministic=True)


def test_three_warpgroups_and_a_whole_head_group_in_one_block(monkeypatch):
    monkeypatch.setattr("onchip.backends.hopper.tuning._LONG", 1)
    check(TARGET, *TARGET.qkv(70, 130, batch=2, heads=4, kv_heads=2))


def test_scores_that_outgrow_the_running_maximum():
    q, k, v = TARGET.qkv(70, 520, batch=1, heads=1, kv_heads=1)
    k[..., 0], q[:, ::3, :, 0] = torch.arange(520)[:, None] // 200, -120
    check(TARGET, q, k, v, backward=False)


def test_blocks_of_keys_that_walk_both_ways_and_stage_their_gradients(monkeypatch):
    monkeypatch.setattr("onchip.backends.hopper.routes._FEW_BLOCKS", 1)
    check(TARGET, *TARGET.qkv(70, 1030, batch=1, heads=2, kv_heads=1, dim=88))


def test_packed_with_a_mask_and_nan_in_unowned_rows():
    q, k, v = (x[0] for x in TARGET.qkv(210, 310, batch=1, heads=2, kv_heads=1))
    q[200:] = k[300:] = v[300:] = math.nan
    offsets = {"cu_seqlens_q": TARGET.ints([0, 0, 170, 175, 200]), "cu_seqlens_k": TARGET.ints([1, 5, 145, 300, 300])}
    options = {"mask": lambda b, h, i, j: j < 130 - i + h, "softcap": 4.0, "dropout": 0.1, "deterministic": True}
    check(TARGET, q, k, v, **offsets, **options)


def test_wide_heads_in_two_launches_and_in_three():
    check(TARGET, *TARGET.qkv(140, 200, batch=1, heads=2, kv_heads=1, dim=184, value_dim=128), causal=True)
    qkv = TARGET.qkv(150, 140, batch=1, heads=1, kv_heads=1, dim=256)
    check(TARGET, *qkv, mask=lambda b, h, i, j: j < 130 - i, softcap=4.0, dropout=0.1)


def test_long_chunks_on_pages_and_on_a_padded_cache(monkeypatch):
    monkeypatch.setattr(importlib.import_module("onchip.backends.hopper.forward"), "_long_chunk", lambda problem: 128)
    shape = {"heads": 2, "kv_heads": 1}
    Step(TARGET, [5, 200], [1, 140], page_size=16, dim=128, **shape).check(causal=True, window=(160, 0))
    Step(TARGET, [150], 130, left_pad=True, rows=True, dim=96, **shape).check(causal=True)
