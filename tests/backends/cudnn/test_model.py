"""The cuDNN form as the back end opens it, with the host's memory standing in for the GPU's."""

import shutil
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

from app.backends.cudnn import model
from app.backends.ort import cuda, device_model
from app.backends.registry import backend_for
from app.core.inputs import trial_inputs

from ..networks import residual_network, run_on_cpu
from ..test_cuda_forms import learnt_from, plan_for
from .host_device import HostDevice, at

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


@pytest.fixture
def device(tmp_path, monkeypatch):
    def on_the_host(bind):
        return lambda binding, name, _, *rest: bind(binding, name, "cpu", *rest)

    device = HostDevice(tmp_path)
    cupy = SimpleNamespace(cuda=SimpleNamespace(alloc=lambda size: SimpleNamespace(ptr=device.allocate(size))))
    monkeypatch.setattr(model, "CudaDevice", lambda *_: device)
    for module in (model, device_model):
        monkeypatch.setattr(module, "import_cupy", lambda _: cupy)
    for name in ("bind_input", "bind_output"):
        monkeypatch.setattr(onnxruntime.IOBinding, name, on_the_host(getattr(onnxruntime.IOBinding, name)))
    monkeypatch.setattr(cuda, "cuda_provider", lambda *_, **__: {"CPUExecutionProvider": {}})
    return device


def test_the_tail_reads_each_batchs_own_results_and_only_the_inputs_that_it_needs(tmp_path, device):
    net = residual_network()
    net.add("Softsign", net.add("Add", net.nodes[-1].output[0], "prior"))
    further = [(name, TensorProto.FLOAT, ["n", 10]) for name in ("prior", "unused")]
    values = {"prior": list(range(10)), "unused": [0] * 10}
    plan = plan_for(net.save(tmp_path / "model.onnx", further=further), tmp_path, inputs=values).but(form="cudnn")
    opened = backend_for("cuda").open_device_model(plan, SimpleNamespace(stream=SimpleNamespace(ptr=0)))
    inputs, tensor = trial_inputs(plan.spec, plan.settings.inputs), device.upload(bytes(4 * 32 * 32 * 3 * 2))
    outputs = {size: opened.prepare(size, tensor, inputs) for size in (1, 4, 2)}

    for size, by_name in outputs.items():
        images = at(tensor, (size, 32, 32, 3))
        images[:] = np.random.default_rng(size).normal(size=images.shape)
        opened.enqueue(size, inputs)
        feed = {name: np.float32([row] * size) for name, row in values.items()}
        expected = run_on_cpu(plan.spec.path, {"input": np.float32(images.transpose(0, 3, 1, 2)), **feed})
        [output] = by_name.values()
        np.testing.assert_allclose(at(output.memory.ptr, (size, output.width), output.dtype), expected, atol=0.01)
    opened.close()


def test_a_learnt_model_gives_its_scores_from_cudnn_and_its_distance_from_the_tail(tmp_path, device):
    plan = plan_for(learnt_from(residual_network, tmp_path), tmp_path).but(form="cudnn")
    opened = backend_for("cuda").open_device_model(plan, SimpleNamespace(stream=SimpleNamespace(ptr=0)))
    images = np.random.default_rng(0).normal(size=(4, 32, 32, 3)).astype(np.float16)
    outputs = opened.prepare(4, device.upload(images.tobytes()), ())
    opened.enqueue(4, ())

    assert list(outputs) == ["logits", "distance"]
    on_cpu = onnxruntime.InferenceSession(plan.spec.path, providers=["CPUExecutionProvider"])
    expected = on_cpu.run(list(outputs), {"input": np.float32(images.transpose(0, 3, 1, 2))})
    for output, rows in zip(outputs.values(), expected, strict=True):
        np.testing.assert_allclose(at(output.memory.ptr, rows.shape, output.dtype), rows, atol=0.004 * abs(rows).max())
    opened.close()
