import os
from types import SimpleNamespace

import numpy as np
import pytest

from onnx_classify.core.host import SharedFiles
from onnx_classify.gpu.device import compile_source, kernel_source
from onnx_classify.gpu.launching import Queue
from onnx_classify.gpu.staging import Staging, aligned

SIZES = [5, 300, 70_000, 256, 1]


def upload(cupy, buffers, gather=None):
    """How many calls to the driver it took, having checked what reached the GPU."""
    staging, queue, copies = Staging(cupy, 1 << 22, gather), Queue(cupy, urgent=True), []
    counting = SimpleNamespace(
        copy_all=lambda each: copies.extend(each) or queue.copy_all(each),
        launch=lambda *arguments: copies.append(arguments) or queue.launch(*arguments),
    )
    for buffer, address in zip(buffers, staging.upload(buffers, counting), strict=True):
        found = np.empty(len(buffer), np.uint8)
        queue.copy(found.ctypes.data, address, len(buffer))
        queue.wait()
        assert found.tobytes() == bytes(buffer)
    return len(copies)


@pytest.fixture
def files(cupy):
    """End to end in shared memory, as a reader leaves them."""
    cupy.cuda.Memory(1)  # makes the context
    memory, views, start = memoryview(SharedFiles(-1, 1 << 20)), [], 0
    for size in SIZES:
        views.append(memory[start : start + size])
        views[-1][:] = os.urandom(size)
        start += aligned(size)
    return views


def test_neighbours_go_in_one_copy_and_others_singly(cupy, files):
    assert upload(cupy, files) == upload(cupy, list(map(bytes, files))) == 1
    assert upload(cupy, files[::-1]) == len(files)
    assert upload(cupy, [files[0], b"between", files[1], files[2], b"after", memoryview(b"them")]) == 4


def test_scattered_files_go_in_one_launch_where_the_gpu_can_read_them(cupy, files, monkeypatch):
    gather = compile_source(cupy, kernel_source("jpeg/gather", {}), "gather").kernel
    assert upload(cupy, files[::-1] * 5, gather) == 1
    assert upload(cupy, [files[2], os.urandom(2 << 20), files[0]], gather) == 2
    monkeypatch.setattr(cupy.cuda.runtime, "deviceGetAttribute", lambda *_: 0)
    assert upload(cupy, files[::-1], gather) == len(files)


def test_memory_that_cannot_be_pinned_is_gathered(cupy, files, monkeypatch):
    def refuse(*_):
        raise cupy.cuda.runtime.CUDARuntimeError(2)

    monkeypatch.setattr(cupy.cuda.runtime, "hostRegister", refuse)
    assert upload(cupy, files[::-1]) == 1
