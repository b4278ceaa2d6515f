"""The GPU's best classes against the CPU's."""

from types import SimpleNamespace

import numpy as np
import pytest

from onnx_classify.gpu.launching import Queue
from onnx_classify.gpu.ranking import MOST_CLASSES, Ranker
from onnx_classify.heads.head import NOT_FINITE, RankedOutputs
from onnx_classify.heads.top_k import TopK


def ranked_on_the_gpu(cupy, rows, activation):
    memory = cupy.cuda.Memory(rows.nbytes)
    queue, ranker = Queue(cupy), Ranker(cupy, rows.shape[1], activation, len(rows))
    queue.copy(memory.ptr, rows.ctypes.data, rows.nbytes)
    ranker.start(queue, memory.ptr, len(rows))
    queue.wait()
    # Rows of zeros show that the answer comes from the kernel.
    outputs = RankedOutputs(logits=np.zeros_like(rows))
    outputs.ranked = {"logits": ranker.ranked}
    return outputs


def head(activation):
    return TopK(SimpleNamespace(output=SimpleNamespace(name="logits"), activation=activation, quantisation=None))


@pytest.mark.parametrize(
    ("classes", "activation", "most"),
    [
        (1, "none", 32),
        (7, "softmax", 32),
        (33, "sigmoid", 32),
        (257, "none", 32),
        (1000, "softmax", 32),
        (24_576, "softmax", 32),
        (MOST_CLASSES, "softmax", 5),
    ],
)
def test_classes_scores_ties_and_faults_are_the_cpus(cupy, classes, activation, most):
    rows = np.random.default_rng(classes).normal(0, 4, (10, classes)).astype(np.float32)
    rows[1], rows[2], rows[3] = rows[1].round(), np.copysign(0, rows[2]), -50 - abs(rows[3])
    # The best classes all lie with the same few threads, which gives the most candidates.
    rows[4] = rows[4] / 100 - np.arange(classes) % 256
    rows[5, -1], rows[6, 0], rows[7, classes // 2] = np.nan, np.inf, -np.inf
    rows[8] = np.where(rows[8] > 9, 5000, 40 + abs(rows[8]))  # Their scores round to 0 or 1, and so are ties.
    outputs = ranked_on_the_gpu(cupy, rows, activation)
    for options in ([1] * 10, [most] * 10, [5, (most, 0.01)] * 5):
        found, expected = (head(activation).read(each, options) for each in (outputs, {"logits": rows}))
        assert [ours is NOT_FINITE for ours in found] == [False] * 5 + [True] * 3 + [False] * 2
        for ours, theirs in zip(found[:5] + found[8:], expected[:5] + expected[8:], strict=True):
            assert ours == (theirs[0], pytest.approx(theirs[1], rel=1e-12, abs=0))


def test_more_classes_than_the_gpu_ranks_come_from_the_outputs(cupy):
    rows = np.random.default_rng(0).normal(size=(2, 1000)).astype(np.float32)
    outputs = ranked_on_the_gpu(cupy, rows, "softmax")
    outputs["logits"] = rows
    assert head("softmax").read(outputs, [33, 1]) == head("softmax").read({"logits": rows}, [33, 1])
