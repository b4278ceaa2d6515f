"""The ladder. Sessions are real; only a provider's failure during a run, which cannot be caused at will, is not."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from app import Classifier, ClassifyError, runtime
from app.backends.ort.runner import Runner
from app.config.loader import load_settings
from app.models.loader import load_model

from .support import BLUE, GREEN, RED, solid_image, write_colour_model, write_model

IMAGES = [solid_image(colour) for colour in (RED, GREEN, BLUE)] * 20
INDICES = [0, 1, 2] * 20


class Failing:
    """A real session that fails when `fault`, given the batch size, says so."""

    def __init__(self, session, faults):
        self.session, self.faults = session, faults

    def run(self, outputs, feed):
        for fault in self.faults:
            if message := fault(len(feed["input"])):
                raise RuntimeError(message)
        return self.session.run(outputs, feed)


@pytest.fixture
def faults(monkeypatch):
    """Makes xnnpack a rung that runs on the CPU until faults are added."""
    faults = []

    def open_runner(plan):
        runner = Runner(plan.but(rung="cpu"))
        if plan.rung == "xnnpack":
            runner.plan, runner.session = plan, Failing(runner.session, faults)
        return runner

    monkeypatch.setattr(runtime, "open_runner", open_runner)
    monkeypatch.setattr(runtime, "check_available", lambda plan: None)
    return faults


def open_runtime(**options):
    settings = load_settings(**options)
    return runtime.Runtime(load_model(settings.models[0], settings.cache_dir), settings.models[0], settings.cache_dir)


def test_a_provider_that_fails_during_a_run_is_left_and_the_images_run_again(colour_model, faults, caplog):
    with Classifier(**colour_model, providers="xnnpack,cpu") as classifier:
        assert classifier.classify(IMAGES[0]).provider == "xnnpack"
        faults.append(lambda size: "the device was lost")
        results = list(classifier.classify_many(IMAGES))
        status = classifier.engine.status()
    assert [(result.provider, result.predictions[0].index) for result in results] == [("cpu", i) for i in INDICES]
    assert (status.step_downs, status.passed_over) == (1, {"xnnpack": "it failed during a run: the device was lost"})
    assert [record.levelname for record in caplog.records].count("WARNING") == 1


def test_with_no_rung_left_every_image_is_unavailable(colour_model, faults):
    with Classifier(**colour_model, providers="xnnpack") as classifier:
        faults.append(lambda size: "the device was lost")
        assert {result.error.code for result in classifier.classify_many(IMAGES)} == {"unavailable"}
        assert classifier.engine.status().provider is None


def test_a_step_down_never_picks_up_a_replaced_model_file(tmp_path, faults):
    with Classifier(write_colour_model(tmp_path / "model.onnx"), providers="xnnpack,cpu") as classifier:
        write_colour_model(tmp_path / "model.onnx", batch="other", gain=-10.0)
        faults.append(lambda size: "the device was lost")
        assert "has changed since it was loaded" in classifier.classify(IMAGES[0]).error.message


def test_out_of_memory_shrinks_the_batch_and_keeps_the_rung(colour_model, faults):
    ladder = open_runtime(**colour_model, providers="xnnpack,cpu")
    faults.append(lambda size: size > 2 and "Failed to allocate memory for requested buffer")
    tensor = np.ones((9, 3, 32, 32), np.float32) * np.arange(9, dtype=np.float32).reshape(-1, 1, 1, 1)
    assert ladder.run_tensor(tensor)[:, 0].tolist() == list(range(0, 90, 10))
    assert (ladder.runner.plan.rung, ladder.runner.max_batch_size, ladder.step_downs) == ("xnnpack", 2, 0)


def test_a_rung_that_opens_but_cannot_infer_is_passed_over_with_one_warning(colour_model, faults, caplog):
    faults.append(lambda size: "cuDNN is missing")
    ladder = open_runtime(**colour_model, providers="xnnpack,cpu")
    assert (ladder.runner.plan.rung, ladder.passed_over) == ("cpu", {"xnnpack": "cuDNN is missing"})
    assert ["cuDNN is missing" in record.message for record in caplog.records if record.levelname == "WARNING"] == [
        True
    ]


def test_only_listed_rungs_are_used(colour_model):
    with pytest.raises(ClassifyError, match=r"no listed provider.*cann: the installed ONNX Runtime has no CANN"):
        Classifier(**colour_model, providers="cann")


def test_a_batch_of_one_baked_into_a_dynamic_model_is_found_out(tmp_path):
    nodes = [
        helper.make_node("ReduceMean", ["input"], ["means"], axes=[2, 3]),
        helper.make_node("Reshape", ["means", "one_row"], ["logits"]),
    ]
    tensors = [("input", TensorProto.FLOAT, ["n", 3, 8, 8])], [("logits", TensorProto.FLOAT, ["n", 3])]
    ladder = open_runtime(
        model=write_model(tmp_path / "baked.onnx", nodes, *tensors, {"one_row": [1, -1]}), providers="cpu"
    )
    tensor = np.ones((3, 3, 8, 8), np.float32) * np.eye(3, dtype=np.float32)[:, :, None, None]
    assert ladder.run_tensor(tensor).tolist() == np.eye(3).tolist()
    assert ladder.runner.max_batch_size == 1


def test_a_batch_shared_out_among_the_cores_keeps_its_order(colour_model, monkeypatch):
    monkeypatch.setattr("app.backends.ort.runner.available_cpus", lambda: 4)
    ladder = open_runtime(**colour_model, providers="cpu")
    ladder.runner.expect_many(seconds_per_image=1)
    tensor = np.ones((19, 3, 32, 32), np.float32) * np.arange(19, dtype=np.float32).reshape(-1, 1, 1, 1)
    assert ladder.run_tensor(tensor)[:, 0].tolist() == list(range(0, 190, 10))
    assert [ladder.runner.best_count(waiting) for waiting in (3, 7, 20)] == [3, 4, 8]


def test_session_settings_reach_the_session(colour_model):
    settings = {"optimization": "basic", "execution_mode": "parallel", "intra_op_threads": 3, "inter_op_threads": 2}
    options = open_runtime(
        **colour_model, providers="cpu", log_level="error", **settings
    ).runner.session.get_session_options()
    assert (options.graph_optimization_level.name, options.execution_mode.name) == ("ORT_ENABLE_BASIC", "ORT_PARALLEL")
    assert (options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level) == (3, 2, 3)


def test_a_missing_custom_op_library_is_named(colour_model):
    with pytest.raises(ClassifyError, match=r"cannot load absent\.so of session\.custom_op_libraries"):
        open_runtime(**colour_model, custom_op_libraries="absent.so")
