"""Filling the model's input on the device. The model here only hands that input back."""

from types import SimpleNamespace

import numpy as np
import pytest

from onnx_classify.backends import device_runner
from onnx_classify.backends.backend import Batch
from onnx_classify.backends.device_runner import DeviceOutput, DeviceRunner
from onnx_classify.backends.plan import Plan
from onnx_classify.config.settings import ModelSettings
from onnx_classify.heads.top_k import TopK, rank
from onnx_classify.images.decoders.decoder import InputTensor
from onnx_classify.models.model_loader import load_model
from onnx_classify.preprocess import to_tensor


@pytest.fixture
def open_runner(cupy, colour_model, tmp_path, monkeypatch):
    monkeypatch.setattr(device_runner, "import_cupy", lambda _: cupy)
    pool = SimpleNamespace(free_all_blocks=lambda: None)
    monkeypatch.setattr(cupy, "get_default_memory_pool", lambda: pool, raising=False)
    settings = ModelSettings(**colour_model)
    spec = load_model(settings, tmp_path)
    spec = spec.model_copy(update={"output": spec.image_input})

    def open_runner(layout, dtype):
        def prepare(size, tensor, inputs):
            return {"input": DeviceOutput(SimpleNamespace(ptr=tensor), np.dtype(dtype), 3 * 32 * 32)}

        model = SimpleNamespace(
            layout=layout, input_type=np.dtype(dtype), notes=[], can_change_threads=False, prepare=prepare
        )
        model.why_no_cuda_graphs, model.enqueue, model.close = None, lambda *_: None, lambda: None
        return DeviceRunner(Plan(spec=spec, settings=settings, cache_dir=tmp_path, rung="cuda"), lambda _: model)

    return open_runner


@pytest.mark.parametrize(("layout", "dtype"), [("nchw", "float32"), ("nhwc", "float16")])
def test_a_clients_tensors_take_their_places_among_pictures(open_runner, layout, dtype):
    runner, chance = open_runner(layout, dtype), np.random.default_rng(0)
    pictures, tensors = chance.integers(0, 256, (2, 32, 32, 3), np.uint8), chance.normal(size=(2, 3, 32, 32))
    first, second = (tensor.astype(np.float32).view(InputTensor) for tensor in tensors)
    seen = runner.launch(Batch([first, pictures[0], second, pictures[1], first]))()["input"]
    runner.close()
    made = to_tensor(list(pictures), runner.plan.spec.recipe, "float32")
    expected = np.array([first, made[0], second, made[1], first])
    np.testing.assert_array_equal(
        seen, (expected if layout == "nchw" else expected.transpose(0, 2, 3, 1)).astype(dtype).reshape(5, -1)
    )


@pytest.mark.parametrize(("dtype", "ranked"), [("float32", ["input"]), ("float16", [])])
def test_batches_that_are_launched_ahead_keep_their_own_best_classes(open_runner, dtype, ranked):
    runner, chance = open_runner("nchw", dtype), np.random.default_rng(0)
    batches = [Batch(list(chance.integers(0, 256, (count, 32, 32, 3), np.uint8))) for count in (3, 4, 2, 1)]
    under_way, found = runner.launch(batches[0]), []
    for batch in batches[1:]:
        earlier, under_way = under_way, runner.launch(batch)
        found.append(earlier())
    found.append(under_way())
    runner.close()
    spec = runner.plan.spec
    for batch, outputs in zip(batches, found, strict=True):
        rows = to_tensor(batch.pictures, spec.recipe, "float32").astype(dtype).reshape(len(batch.pictures), -1)
        assert list(outputs.ranked) == ranked
        assert TopK(spec).rank(outputs, 5).indices == rank(spec.activation, rows, 5).indices
