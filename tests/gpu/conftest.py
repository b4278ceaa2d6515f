import shutil

import numpy as np
import pytest

from onnx_classify.gpu import launching
from onnx_classify.gpu.device import import_cupy
from onnx_classify.gpu.jpeg.batch import JpegBatch
from onnx_classify.gpu.jpeg.kernels import IMAGE, WANTED
from onnx_classify.gpu.resizing import TASK_FIELDS

from . import emulation


@pytest.fixture(scope="module", params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request, tmp_path_factory):
    if request.param == "real":
        yield import_cupy(tmp_path_factory.getbasetemp())
        return
    if not shutil.which("g++"):
        pytest.skip("needs g++, to run the kernels on the CPU")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launching, "load_driver", lambda: emulation.driver)
        yield emulation.cupy


@pytest.fixture
def separate_memory(cupy, monkeypatch):
    """Moves each part of each image to an allocation of its own, where a sanitizer sees any access beyond it."""
    decode = JpegBatch.decode

    def move_and_read(batch, files, windows, scratch, progressive):
        queue, batch.allocations = batch._queue, []

        def write(address, data):
            queue.copy(address, np.frombuffer(data, np.uint8).ctypes.data, len(data))
            queue.wait()

        def launch_apart(list_launches, *key):
            placing, *stages = list_launches(*key)
            queue.launch(*placing[:3], *placing.arguments)
            records = list(IMAGE.iter_unpack(batch._fetch(batch._images, len(files) * IMAGE.size)))
            last_end = records[-1][7] + WANTED.unpack(windows[-1].record)[18]
            assert (records[0][1], last_end <= scratch.stop) == (scratch.start, True)
            ends = [record[1] for record in records[1:]] + [last_end]
            for number, (record, end, data) in enumerate(zip(records, ends, files, strict=True)):
                assert batch._fetch(record[0], len(data)).tobytes() == data
                sizes = [len(data) + -len(data) % 16, *np.diff([*record[1:8], end]).tolist()]
                parts = [cupy.cuda.Memory(size) for size in sizes]
                batch.allocations += parts
                write(parts[0].ptr, data)
                write(batch._images + number * IMAGE.size, IMAGE.pack(*(part.ptr for part in parts), *record[8:]))
                task = batch._tasks + number * 8 * TASK_FIELDS
                write(task, (batch._fetch(task, 8).view(np.int64) + (parts[7].ptr - record[7])).tobytes())
            for stage in stages:
                queue.launch(*stage[:3], *stage.arguments)

        with monkeypatch.context() as patch:
            patch.setattr(queue, "launch_together", launch_apart)
            return decode(batch, files, windows, scratch, progressive)

    monkeypatch.setattr(JpegBatch, "decode", move_and_read)
