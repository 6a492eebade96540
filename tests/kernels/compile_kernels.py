"""Compiles one backend's configurations for a GPU that need not be present, and prints what came out.

Run as a program, because the rest of the suite has Triton in its interpreter.
"""

import gc
import importlib
import json
import sys

import torch
from triton.backends.compiler import GPUTarget

from onchip.api.lowering import lower, lower_varlen
from onchip.spec.operands import Cache
from onchip.tile.device import ABSENT
from onchip.tile.launch import compile_only

HALF, BRAIN, SINGLE, FP8 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn


def train(backend, dtype, dim, value_dim=None, *, every_option=False, length=256, **options):
    q, k, v = (torch.empty(2, length, 4, width, dtype=dtype) for width in (dim, dim, value_dim or dim))
    if every_option:
        offsets, documents = torch.tensor([0, 100, 512], dtype=torch.int32), torch.zeros(512, dtype=torch.int32)
        problem, operands = lower_varlen(
            *(x.flatten(0, 1) for x in (q, k, v)),
            offsets,
            offsets,
            mask=lambda b, h, i, j: documents[i] == documents[j],
            softcap=30.0,
            alibi=torch.ones(4),
            sinks=torch.ones(4),
            dropout=0.1,
            deterministic=True,
        )
        operands = operands._replace(seed=torch.zeros(2, dtype=torch.int32))
    else:
        problem, operands = lower(q, k, v, causal=True, **options)
    assert backend.declines(problem, "backward") is None
    saved = backend.forward(problem, operands)
    backend.backward(problem, operands, saved, saved.out, None, (0,) if "bias" in options else ())


def serve(backend, dtype, dim, queries, *, stored=None, value_dim=None):
    q, k = torch.empty(2, queries, 32, dim, dtype=dtype), torch.empty(2, 256, 2, dim, dtype=dtype)
    problem, operands = lower(q, k, k[..., :value_dim], causal=True)
    keys = torch.empty(32, 16, 2, dim, dtype=stored or dtype)
    new, angles, scales = k[:, :queries], torch.empty(256, 16), torch.ones(2) if stored else None
    cache = Cache(
        seqlens=torch.zeros(2, dtype=torch.int32),
        new_k=new,
        new_v=new[..., :value_dim],
        page_table=torch.zeros(2, 16, dtype=torch.int32),
        cos=angles,
        sin=angles,
        k_scale=scales,
        v_scale=scales,
    )
    values = keys[..., :value_dim] if value_dim else keys.clone()
    backend.cached(problem._replace(fp8_cache=bool(stored)), operands._replace(k=keys, v=values), cache)


def hopper_cases(b, capability):
    yield "dim 64", lambda: train(b, BRAIN, 64)
    yield "dim 64, long", lambda: train(b, BRAIN, 64, length=2048)
    yield "dim 96", lambda: train(b, HALF, 96)
    yield "dim 128", lambda: train(b, HALF, 128)
    yield "dim 64, a score function", lambda: train(b, HALF, 64, softcap=30.0)
    yield "dim 128, every option", lambda: train(b, BRAIN, 128, every_option=True)
    yield "dim 192 with values of 128", lambda: train(b, BRAIN, 192, 128)
    yield "dim 256", lambda: train(b, BRAIN, 256)
    yield "paged prefill", lambda: serve(b, BRAIN, 128, 256)


def triton_cases(b, capability):
    for dim in (64, 128, 256, 512) if capability >= 80 else (128,):
        yield f"16 bits, dim {dim}", lambda dim=dim: train(b, HALF, dim)
    for dim in (32, 64, 256) if capability >= 80 else ():
        yield f"float32, dim {dim}", lambda dim=dim: train(b, SINGLE, dim)
    yield "decoding", lambda: serve(b, HALF, 128, 1)
    if capability >= 80:
        yield "paged prefill", lambda: serve(b, BRAIN, 128, 256)
        yield "latent decoding", lambda: serve(b, BRAIN, 576, 1, value_dim=512)
    if capability == 89:  # the least shared memory of these, and the first with fp8
        yield "every option", lambda: train(b, BRAIN, 128, every_option=True)
        yield "bias gradient", lambda: train(b, BRAIN, 64, bias=torch.empty(256, 256, dtype=BRAIN))
    if capability >= 89:
        yield "fp8 decoding", lambda: serve(b, BRAIN, 128, 1, stored=FP8)


def main(name, capability):
    backend = importlib.import_module(f"onchip.backends.{name}")
    backend_cases = {"hopper": hopper_cases, "triton": triton_cases}[name]
    report = {}
    gc.freeze()
    for case, run in backend_cases(backend, capability):
        with compile_only(GPUTarget("cuda", capability, 32), ABSENT[capability].smem_bytes) as binaries:
            run()
        words = ("wgmma.mma_async", "cp.async.bulk.tensor", "setmaxnreg", "tf32")
        report[case] = [
            {"name": x.name, "smem_bytes": x.metadata.shared, "uses": [w for w in words if w in x.asm["ptx"]]}
            for x in binaries
        ]
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
