"""The CUDA back end's forms: which a model gets, on any host, and how they run, on a GPU."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from app import Classifier
from app.backends.ort.fp16 import half_precision_model
from app.backends.registry import backend_for
from app.models.derived.network import Network
from app.models.derived.new_head import LinearHead, write_with_new_head

from .networks import Net, random_network, residual_network, run_on_cpu, transformer
from .plans import make_plan

RECIPE = {"resize": "stretch", "filter": "bilinear"}
LEARNT_FORMS = [(residual_network, "cudnn"), (transformer, "fused attention")]


def with_softplus():
    net = Net()
    x = net.add("Softplus", net.conv("input", 3, 8))
    net.head(net.add("Add", net.conv(x, 8, 8), x), 8)
    return net


def with_a_tail():
    net = residual_network()
    net.add("Softsign", net.nodes[-1].output[0])
    return net


def plan_for(path, cache, **settings):
    return make_plan(cache, "cuda", model=path, **settings).but(half=True, tuned=True)


def learnt_from(build, folder):
    """The folder that `learn` would write, with a head of random values."""
    base = plan_for(build().save(folder / "base.onnx"), folder).spec
    rows = np.random.default_rng(0).normal(size=(4, Network(base).embedding()[1]))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    write_with_new_head(base, LinearHead(tuple("abcd"), rows, np.zeros(4), rows, 0.5), folder / "learnt")
    return folder / "learnt"


@pytest.mark.parametrize(
    ("build", "fastest"),
    [(residual_network, ["cudnn"]), (with_a_tail, ["cudnn"]), (transformer, ["fused attention"]), (with_softplus, [])],
)
def test_a_model_is_offered_only_the_forms_that_suit_it(tmp_path, build, fastest):
    plan = plan_for(build().save(tmp_path / "model.onnx"), tmp_path)
    assert backend_for("cuda").forms(plan) == [*fastest, "rewritten", "saved"]
    plan.spec.path.unlink()  # a later start does not read the graph
    assert backend_for("cuda").forms(plan) == [*fastest, "rewritten", "saved"]
    assert backend_for("cuda").forms(plan.but(half=False)) == ["saved"]


@pytest.mark.parametrize(("build", "form"), LEARNT_FORMS)
def test_a_learnt_model_is_offered_its_bases_form(tmp_path, build, form):
    assert backend_for("cuda").forms(plan_for(learnt_from(build, tmp_path), tmp_path))[0] == form


@pytest.mark.parametrize("option", ["enable_cuda_graph", "prefer_nhwc"])
def test_an_option_that_cudnn_could_not_follow_leaves_the_model_to_onnx_runtime(tmp_path, option):
    path = residual_network().save(tmp_path / "model.onnx")
    plan = plan_for(path, tmp_path, provider_options={"cuda": {option: False}})
    assert backend_for("cuda").forms(plan) == ["rewritten", "saved"]


def test_the_fp16_copy_with_fused_attention_gives_the_same_answers(tmp_path):
    plan = plan_for(transformer(width=96).save(tmp_path / "model.onnx"), tmp_path)
    plain, fused = (half_precision_model(plan.but(form=form)) for form in ("rewritten", "fused attention"))
    assert ["MultiHeadAttention" in str(onnx.load(path).graph.node) for path in (plain, fused)] == [False, True]
    assert TensorProto.FLOAT not in {weight.data_type for weight in onnx.load(fused).graph.initializer}
    images = np.random.default_rng(1).normal(size=(3, 32, 32, 3)).astype(np.float16)
    expected = run_on_cpu(plan.spec.path, {"input": images.transpose(0, 3, 1, 2).astype(np.float32)})
    np.testing.assert_allclose(run_on_cpu(fused, {"input": images}), expected, atol=0.01)


def assert_runs_as(form, path, inputs=None):
    """Every batch size is held to the CPU's answers when it is warmed up, and any failure would leave a note."""
    images = [np.full((40, 40, 3), colour, np.uint8) for colour in np.random.default_rng(0).integers(0, 256, (150, 3))]
    with (
        Classifier(path, recipe=RECIPE, providers="cuda", precision="fp16", decoder="cpu") as on_gpu,
        Classifier(path, recipe=RECIPE, providers="cpu") as on_cpu,
    ):
        found, expected = (
            [result.logits for result in side.classify_many(images, logits=True, inputs=inputs)]
            for side in (on_gpu, on_cpu)
        )
        status = on_gpu.engine.status()
        assert (status.provider, status.notes, on_gpu.engine._runtime.runner.plan.form) == ("cuda", [], form)
    np.testing.assert_allclose(found, expected, atol=0.01 * np.abs(expected).max())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("build", "batch", "form"),
    [
        (residual_network, "n", "cudnn"),
        (residual_network, 2, "cudnn"),
        (with_a_tail, "n", "cudnn"),
        (lambda: random_network(3), "n", "cudnn"),
        (transformer, "n", "fused attention"),
        (with_softplus, "n", "rewritten"),
    ],
)
def test_each_form_gives_the_cpus_answers_and_says_nothing(tmp_path, build, batch, form):
    assert_runs_as(form, build().save(tmp_path / "model.onnx", (batch, 3, 32, 32)))


@pytest.mark.gpu
@pytest.mark.parametrize(("build", "form"), LEARNT_FORMS)
def test_a_learnt_model_runs_in_its_bases_form(tmp_path, build, form):
    assert_runs_as(form, learnt_from(build, tmp_path))


@pytest.mark.gpu
def test_a_further_input_reaches_the_tail(tmp_path):
    net = residual_network()
    net.add("Add", net.nodes[-1].output[0], "prior")
    path = net.save(tmp_path / "model.onnx", further=[("prior", TensorProto.FLOAT, ["n", 10])])
    assert_runs_as("cudnn", path, {"prior": np.arange(10)})
