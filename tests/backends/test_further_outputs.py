"""Further heads, embeddings and heat maps, where a GPU treats them otherwise than the CPU. No GPU is needed."""

import pytest
from onnx import TensorProto, helper

from app import Classifier
from app.backends.check import Check, WrongAnswersError
from app.backends.ort.cpu import Cpu
from app.config.loader import load_settings
from app.models.derived.outputs import with_outputs_for

from ..support import RED, solid_image, write_model
from .networks import residual_network
from .plans import make_plan

pytestmark = pytest.mark.usefixtures("checks")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CLASSIFY_CACHE_DIR", str(tmp_path / "cache"))


def test_a_check_of_two_heads_is_not_recalled_for_one_of_them(tmp_path):
    nodes = [
        helper.make_node("ReduceMean", ["input"], ["most"], axes=[2, 3], keepdims=0),
        helper.make_node("Neg", ["most"], ["least"]),
    ]
    heads = [(name, TensorProto.FLOAT, ["n", 3]) for name in ("most", "least")]
    path = write_model(tmp_path / "two.onnx", nodes, [("input", TensorProto.FLOAT, ["n", 3, 8, 8])], heads)
    for names in ("most,least", "most"):
        with Classifier(path, output_name=names, providers="checked") as classifier:
            assert classifier.classify(solid_image(RED)).predictions[0].index == 0


def test_a_heat_map_is_held_to_the_cpus_only_where_both_show_the_same_class(tmp_path):
    plan = make_plan(tmp_path, "cpu", model=residual_network().save(tmp_path / "model.onnx"))
    spec = with_outputs_for(plan.spec, ["heat_map"], tmp_path)
    runner = Cpu("cpu").open(plan.but(spec=spec))
    expected = Check(runner).one_by_one()
    expected[spec.extra_outputs["heat_map"]][1] *= -1
    with pytest.raises(WrongAnswersError):
        Check(runner, expected).batch(4)

    def with_a_tie(batch, launch=runner.launch):
        outputs = launch(batch)()
        outputs["logits"][:] = 0
        return lambda: outputs

    # The CPU put another class first on that photo, by less than fp16 can tell.
    expected["logits"][:] = 0
    expected["logits"][1, 1] = 1e-9
    runner.launch = with_a_tie
    Check(runner, expected).batch(4)


def test_an_engine_that_is_not_built_inside_a_request_names_a_cure_that_works(tmp_path):
    path, photo = residual_network().save(tmp_path / "model.onnx"), solid_image(RED)
    with Classifier.from_settings(load_settings(model=path, providers="building"), "serve") as classifier:
        message = classifier.classify(photo, embedding=True).error.message
    assert ("set `embedding`" in message, "classify pull" in message) == (True, False)
    with Classifier.from_settings(load_settings(model=path, providers="building", embedding=True), "serve") as cured:
        assert cured.classify(photo).embedding
