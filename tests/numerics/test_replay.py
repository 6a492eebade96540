"""From its third call with the same layouts, a GPU pass is replayed from a recording."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.accuracy import assert_identical
from support.check import check
from support.options import make_options, pack
from support.serving import Step
from support.targets import AUTOMATIC, HOPPER, TRITON, gpu_kernels, on

import onchip

kernels = on(TRITON, HOPPER)


@pytest.fixture
def replays(monkeypatch):
    from onchip.tile.recording import Recording

    calls, replay = [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda *args: calls.append(None) or replay(*args))
    monkeypatch.setattr("onchip.tile.replay._KEPT", 2**20)  # or earlier tests would decide when all are dropped
    return calls


@pytest.mark.parametrize("names", [["causal"], ["mask_function"], ["dropout"]], ids="+".join)
@kernels
def test_new_values_at_new_addresses(target, names, replays):
    length, held = target.length(150), []
    for _ in range(3):
        held.append(target.qkv(length, length, batch=1, heads=2))
        check(target, *held[-1], **make_options(names, target, 1, 2, length, length))
    assert len(replays) == 2


@kernels
def test_new_offsets(target, replays):
    for lengths in [10, 21], [30, 1], [0, 31]:
        qkv, offsets = pack(target, lengths, lengths, spare=2, heads=2)
        check(target, *qkv, **offsets, causal=True)
    assert len(replays) == 2


@kernels
def test_aliases_strides_and_alignment_each_have_their_own_recording(target, replays):
    q, k, v = target.qkv(23, 23, batch=1, heads=2)
    shifted = target.randn(k.numel() + 1)[1:].view(k.shape)
    for keys, values in (q, q), (k, v), (k.transpose(1, 2).contiguous().transpose(1, 2), v), (shifted, v):
        results = [onchip.attention(q, keys, values, backend=target.backend) for _ in range(3)]
        assert_identical("the replayed output", results[2], results[0])
        assert results[2].data_ptr() != results[1].data_ptr()
    assert len(replays) == 4


@on(TRITON, AUTOMATIC)
def test_a_cache(target, replays):
    for _ in range(3):
        Step(target, [5, 43], 1, page_size=16).check(causal=True)
    assert replays


@gpu_kernels
def test_threads_and_streams_share_a_recording(target):
    inputs = [target.qkv(200, 200) for _ in range(4)]
    expected = [onchip.attention(*qkv, backend=target.backend) for qkv in inputs]
    torch.cuda.synchronize()

    def repeat(at):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [onchip.attention(*inputs[at], backend=target.backend) for _ in range(100)]
            return all(torch.equal(x, expected[at]) for x in results)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeat, range(4)))


@on(HOPPER)
def test_the_driver_and_tritons_launcher_agree(target, monkeypatch):
    from onchip.tile import launch, nvidia

    def refuse(*args):
        raise nvidia.UnknownConvention

    qkv, results = target.qkv(333, 333), []
    for kind in nvidia.Kernel, launch._Indirect:
        monkeypatch.setattr(launch, "_kernels", {})
        results.append(check(target, *qkv, d_out=qkv[0], causal=True))
        assert {type(kernel) for kernel in launch._kernels.values()} == {kind}
        monkeypatch.setattr(nvidia, "Kernel", refuse)
    for name in ("out", "d_k", "d_v"):
        assert_identical(name, results[1][name], results[0][name])


@gpu_kernels
def test_a_replay_needs_no_more_memory(target):
    qkv, peaks = [x.requires_grad_() for x in target.qkv(777, 777)], []
    out = onchip.attention(*qkv, backend=target.backend)
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        torch.autograd.grad(out, qkv, out, retain_graph=True)
        peaks.append(torch.cuda.memory_stats()["requested_bytes.all.peak"])
    assert max(peaks[1:]) <= peaks[0]
