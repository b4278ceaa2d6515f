import mmap
from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from app.serving.link.arena import Arena


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.none() | st.integers(0, 70), max_size=80))
def test_nothing_is_overwritten_before_it_is_freed(steps):
    arena, unread = Arena(mmap.mmap(-1, 64)), deque()
    for number, size in enumerate(steps):
        if size is not None:
            data = bytes([number]) * size
            if (position := arena.put(data)) is None:
                assert unread or size > 64
            else:
                unread.append((position, data))
        elif unread:
            position, data = unread.popleft()
            arena.free(position + len(data))
        assert all(arena.get(position, len(data)) == data for position, data in unread)
