"""Shared-memory stages that one partition fills and others drain.

Both sides count the uses of a ring. The count gives the stage and its barriers' phase.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from onchip.tile import Value


class Ring(NamedTuple):
    full: Value
    empty: Value


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Value:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(COUNT):
        mbarrier.init(barriers.index(at), count=ARRIVALS)
    return barriers


@gluon.jit
def new_ring(STAGES: gl.constexpr, READERS: gl.constexpr) -> Ring:
    return Ring(new_barriers(STAGES, 1), new_barriers(STAGES, READERS))


@gluon.jit
def stage_of(ring: Ring, use: gl.tensor) -> gl.tensor:
    return (gl.cast(use, gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase(ring: Ring, use: gl.tensor) -> gl.tensor:
    return (gl.cast(use, gl.uint32) // ring.full.shape[0]).to(gl.int32) & 1


@gluon.jit
def acquire(ring: Ring, use: gl.tensor) -> gl.tensor:
    """Waits until the stage may be written."""
    stage = stage_of(ring, use)
    mbarrier.wait(ring.empty.index(stage), _phase(ring, use) ^ 1)
    return stage


@gluon.jit
def acquire_for_tma(ring: Ring, use: gl.tensor, BYTES: gl.constexpr) -> tuple[gl.tensor, Value]:
    """The stage, and the barrier that publishes it once `BYTES` have arrived."""
    stage = acquire(ring, use)
    mbarrier.expect(ring.full.index(stage), BYTES)
    return stage, ring.full.index(stage)


@gluon.jit
def publish(ring: Ring, use: gl.tensor) -> None:
    mbarrier.arrive(ring.full.index(stage_of(ring, use)))


@gluon.jit
def receive(ring: Ring, use: gl.tensor) -> gl.tensor:
    """Waits until the stage may be read."""
    stage = stage_of(ring, use)
    mbarrier.wait(ring.full.index(stage), _phase(ring, use))
    return stage


@gluon.jit
def release(ring: Ring, use: gl.tensor, done: Value = True) -> None:
    mbarrier.arrive(ring.empty.index(stage_of(ring, use)), pred=done)
