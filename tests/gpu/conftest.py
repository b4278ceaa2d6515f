import shutil

import numpy as np
import pytest

from onnx_classify.gpu import launching
from onnx_classify.gpu.device import import_cupy
from onnx_classify.gpu.jpeg.batch import JpegBatch
from onnx_classify.gpu.jpeg.kernels import IMAGE, TASK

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

    def move_and_read(batch, progressive):
        batch.allocations = []
        records = [IMAGE.unpack(record) for record in batch._images]
        ends = [record[1] for record in records[1:]] + [batch._next[1]]
        for number, (record, end, data) in enumerate(zip(records, ends, batch._files, strict=True)):
            sizes = [len(data) + -len(data) % 16, *np.diff([*record[1:8], end]).tolist()]
            parts = [cupy.cuda.Memory(size) for size in sizes]
            batch.allocations += parts
            batch._queue.copy(parts[0].ptr, np.frombuffer(data, np.uint8).ctypes.data, len(data))
            batch._images[number] = IMAGE.pack(*(part.ptr for part in parts), *record[8:])
            if batch._tasks:
                source, *rest = TASK.unpack(batch._tasks[number])
                batch._tasks[number] = TASK.pack(source - record[7] + parts[7].ptr, *rest)
        return decode(batch, progressive)

    monkeypatch.setattr(JpegBatch, "decode", move_and_read)
