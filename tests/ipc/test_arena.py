import contextlib
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferlane.ipc import arena as arena_module
from inferlane.ipc.arena import MIN_SHARED_BYTES, REGION_BYTES, Allocator, Arena, create_arena

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs memfd")

MB = 1 << 20


@contextlib.contextmanager
def new_arena():
    arena = create_arena(3)
    try:
        yield arena
    finally:
        os.close(arena.fd)


@pytest.fixture
def arena(monkeypatch):
    monkeypatch.setattr(arena_module, "_MAX_IDLE_BYTES", 4 * MB)
    with new_arena() as arena:
        yield arena


def memory_of(arena):
    return os.fstat(arena.fd).st_blocks * 512


def burst(allocator, size, count):
    for offset in [allocator.store(bytes(size)) for _ in range(count)]:
        allocator.free(offset, size)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(MIN_SHARED_BYTES, 300_000), st.booleans()))
)
def test_live_buffers_keep_their_bytes_whatever_else_comes_and_goes(operations):
    with new_arena() as arena, pytest.MonkeyPatch.context() as patch:
        patch.setattr(arena_module, "_MAX_IDLE_BYTES", MB // 2)
        allocators, live = [Allocator(arena, region) for region in (0, 1)], []
        for number, (region, size, free_first) in enumerate(operations):
            if free_first and live:
                owner, offset, data = live.pop(size % len(live))
                allocators[owner].free(offset, len(data))
            data = bytes([number % 255 + 1]) * size
            live.append((region, allocators[region].store(data), data))
        other_window = Arena(arena.fd)
        for region, offset, data in live:
            assert offset // REGION_BYTES == region
            assert bytes(other_window.view(offset, len(data))) == data


def test_a_freed_buffer_is_reused_for_a_similar_size(arena):
    allocator = Allocator(arena, 1)
    offset = allocator.store(bytes(100_000))
    allocator.free(offset, 100_000)
    assert allocator.store(bytes(90_000)) == offset


def test_a_buffer_may_be_larger_than_a_slab(arena, monkeypatch):
    monkeypatch.setattr(arena_module, "_SLAB_BYTES", MB)
    allocator = Allocator(arena, 1)
    contents = [os.urandom(size) for size in (40_000, 3 * MB, MB, 40_000)]
    offsets = [allocator.store(data) for data in contents]
    assert [
        bytes(arena.view(o, len(d))) for o, d in zip(offsets, contents, strict=True)
    ] == contents


def test_memory_beyond_the_idle_limit_goes_back_to_the_system(arena):
    burst(Allocator(arena, 1), MB, 20)
    assert memory_of(arena) == 4 * MB


def test_a_buffer_above_the_idle_limit_does_not_displace_the_others(arena):
    allocator = Allocator(arena, 1)
    burst(allocator, MB, 2)
    burst(allocator, 8 * MB, 1)
    assert memory_of(arena) == 2 * MB


def test_a_past_burst_of_one_size_does_not_keep_another_from_being_recycled(arena):
    allocator = Allocator(arena, 1)
    burst(allocator, MB, 20)
    offset = allocator.store(b"\1" * (MB // 2))
    allocator.free(offset, MB // 2)
    assert arena.view(offset, MB // 2)[0] == 1  # discarded pages read as zeros
    assert memory_of(arena) <= 4 * MB


def test_a_full_region_refuses_rather_than_enter_the_next(arena, monkeypatch):
    monkeypatch.setattr(arena_module, "REGION_BYTES", 2 * MB)
    with pytest.raises(MemoryError, match="no shared buffer"):
        burst(Allocator(arena, 1), MB, 3)
