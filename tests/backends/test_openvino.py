"""The `openvino` extra, which `make test-openvino` installs. Without bf16 instructions OpenVINO computes in fp32."""

import os
import sys
from contextlib import closing, suppress

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnx_classify import Classifier
from onnx_classify.backends.backend import Batch
from onnx_classify.backends.cpu import cpu_runner, openvino_library
from onnx_classify.backends.cpu.cpu_backend import Cpu
from onnx_classify.backends.cpu.openvino_session import OpenVinoSession
from onnx_classify.backends.plan import OPENVINO
from onnx_classify.backends.verification import speed_contest
from onnx_classify.backends.verification.check_process import Report

from ..support import COFFEE, RED, SAMPLE, as_flags, run_classify, solid_image, write_model, write_residual_model
from ..test_runtime import IMAGES, INDICES, answers, busy, warnings
from .plans import make_plan

pytestmark = pytest.mark.skipif(not openvino_library.is_installed(), reason="needs the openvino extra")
ALL_ON_CPU = [("cpu", index) for index in INDICES]
IMAGE, LOGITS = ("input", TensorProto.FLOAT, ["n", 3, 32, 32]), ("logits", TensorProto.FLOAT, ["n", 3])
MEANS = helper.make_node("ReduceMean", ["input"], ["means"], axes=[2, 3], keepdims=0)


@pytest.fixture(autouse=True, scope="module")
def _processor_with_bf16(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLASSIFY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(openvino_library, "why_no_bf16", lambda: None)
        patch.setattr(cpu_runner, "_WORTH_A_THREAD_SECONDS", 0)
        yield


@pytest.fixture
def faults(monkeypatch):
    """Each of these is given OpenVINO's outputs in this process, and may change them or raise."""
    faults, run = [], OpenVinoSession.run

    def run_with_faults(self, names, feed):
        outputs = run(self, names, feed)
        for fault in faults:
            fault(outputs[0])
        return outputs

    monkeypatch.setattr(OpenVinoSession, "run", run_with_faults)
    return faults


def precision_of(classifier):
    return classifier.engine.status().precision


def test_a_busy_cpu_gives_the_logits_and_embeddings_of_fp32(tmp_path, faults, caplog):
    model, photos, runs = write_residual_model(tmp_path / "m.onnx"), [SAMPLE, COFFEE, *IMAGES[:3]] * 8, []
    faults.append(runs.append)
    found = {}
    for precision in (None, "fp32"):
        with busy("cpu", model=model, precision=precision, logits=True, embedding=True) as classifier:
            results = list(classifier.classify_many(photos))
            found[precision_of(classifier)] = np.array([[*each.logits, *each.embedding] for each in results])
    assert found["bf16"] == pytest.approx(found["fp32"], abs=0.05 * np.abs(found["fp32"]).max())
    assert (sum(map(len, runs)) >= len(photos), warnings(caplog)) == (True, [])


def test_a_batch_with_two_images_for_each_core_runs_in_pairs(colour_model, tmp_path, monkeypatch, faults):
    monkeypatch.setattr(cpu_runner, "available_cpus", lambda: 2)
    with closing(Cpu("cpu").open(make_plan(tmp_path, "cpu", **colour_model).but(half=True, form=OPENVINO))) as runner:
        runner.expect_many(seconds_per_image=1)
        runs = []
        faults.append(lambda rows: runs.append(len(rows)))
        for count, sizes in ((3, [1] * 3), (8, [2] * 4)):
            runs.clear()
            outputs = runner.launch(Batch([np.full((32, 32, 3), 20 * n, np.uint8) for n in range(count)]))()
            assert outputs["logits"][:, 0].tolist() == pytest.approx([200 * n / 255 for n in range(count)], rel=0.02)
            assert runs == sizes


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives each thread a niceness")
def test_the_models_threads_give_way_and_the_callers_keep_their_priority(colour_model, tmp_path):
    def nicenesses():
        found = {}
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):  # It has just ended.
                found[thread] = os.getpriority(os.PRIO_PROCESS, int(thread))
        return found

    plan = make_plan(tmp_path, "cpu", **colour_model).but(half=True, form=OPENVINO)
    before = nicenesses()
    session = OpenVinoSession(plan.with_session(intra_op_threads=1))
    session.run(["logits"], {"input": np.zeros((1, 3, 32, 32), np.float32)})
    after = nicenesses()
    assert max(after.values()) > os.nice(0)
    assert all(after.get(thread, niceness) == niceness for thread, niceness in before.items())


def test_the_model_runs_where_priorities_cannot_be_changed(colour_model, tmp_path, monkeypatch):
    def forbid(_):
        raise PermissionError

    monkeypatch.setattr(os, "nice", forbid, raising=False)
    plan = make_plan(tmp_path, "cpu", **colour_model).but(half=True, form=OPENVINO)
    session = OpenVinoSession(plan.with_session(intra_op_threads=1))
    green = np.zeros((1, 3, 32, 32), np.float32) + np.float32([0, 1, 0])[:, None, None]
    assert session.run(["logits"], {"input": green})[0].argmax() == 1


def test_a_short_run_stays_in_fp32_until_it_grows_or_bf16_is_asked_for(colour_model):
    with Classifier(**colour_model, providers="cpu") as classifier:
        classifier.classify(IMAGES[0])
        assert precision_of(classifier) == "fp32"
        assert answers(classifier.classify_many(IMAGES * 3)) == ALL_ON_CPU * 3
        assert precision_of(classifier) == "bf16"
    with Classifier(**colour_model, providers="cpu", precision="bf16") as classifier:
        assert (answers([classifier.classify(IMAGES[1])]), precision_of(classifier)) == ([("cpu", 1)], "bf16")


def test_further_inputs_and_a_fixed_batch_reach_the_model(tmp_path):
    nodes = [MEANS, helper.make_node("Add", ["means", "bias"], ["logits"])]
    inputs = [("input", TensorProto.FLOAT, [2, 3, 32, 32]), ("bias", TensorProto.FLOAT, [3])]
    model = write_model(tmp_path / "m.onnx", nodes, inputs, [("logits", TensorProto.FLOAT, [2, 3])])
    with Classifier(model, providers="cpu", precision="bf16", inputs={"bias": [0, 0, 5]}) as classifier:
        assert answers(classifier.classify_many(IMAGES[:5])) == [("cpu", 2)] * 5
        assert precision_of(classifier) == "bf16"


def test_a_model_that_openvino_cannot_read_stays_in_fp32_and_says_why(tmp_path):
    nodes = [MEANS, helper.make_node("Scaler", ["means"], ["logits"], domain="ai.onnx.ml", offset=[0.0], scale=[9.0])]
    with busy("cpu", model=write_model(tmp_path / "m.onnx", nodes, [IMAGE], [LOGITS])) as classifier:
        assert answers(classifier.classify_many(IMAGES)) == ALL_ON_CPU
        status = classifier.engine.status()
    assert (status.precision, status.notes[0].startswith("it stays in fp32, since bf16 failed")) == ("fp32", True)


@pytest.mark.parametrize("when", ["at the start", "on the first photos"])
@pytest.mark.parametrize(
    "fault",
    [lambda rows: np.negative(rows, out=rows), lambda rows: rows.fill(np.inf), lambda rows: 1 / 0],
    ids=["wrong", "not finite", "an error"],
)
def test_whatever_goes_wrong_in_openvino_every_photo_gets_the_answer_of_fp32(colour_model, faults, caplog, fault, when):
    faults += [fault] * (when == "at the start")
    with busy("cpu", **colour_model) as classifier:
        faults[:] = [fault]
        assert answers(classifier.classify_many(IMAGES)) == ALL_ON_CPU
        status = classifier.engine.status()
    assert (status.provider, status.precision, status.step_downs, len(warnings(caplog))) == ("cpu", "fp32", 0, 1)


def test_one_photo_that_overflows_runs_in_fp32_and_the_model_stays_in_bf16(colour_model, faults):
    with busy("cpu", **colour_model) as classifier:
        list(classifier.classify_many(IMAGES[:9]))
        faults.append(lambda rows: rows.fill(np.nan))
        assert (answers([classifier.classify(solid_image(RED))]), precision_of(classifier)) == ([("cpu", 0)], "bf16")


@pytest.mark.parametrize("faster", ["openvino", "saved", "really timed"])
def test_an_int8_model_runs_on_the_faster_of_the_two(tmp_path, monkeypatch, faults, faster):
    nodes = [
        MEANS,
        helper.make_node("DequantizeLinear", ["weights", "step"], ["real"]),
        helper.make_node("MatMul", ["means", "real"], ["logits"]),
    ]
    weights = {"weights": np.eye(3, dtype=np.int8) * 100, "step": np.float32(0.1)}
    model, runs = write_model(tmp_path / "m.onnx", nodes, [IMAGE], [LOGITS], weights), []

    def timed(plan, module):
        return Report(outcome="passed", images_per_second=100.0 + (plan.form == faster))

    if faster != "really timed":
        monkeypatch.setattr(speed_contest, "check_in_child", timed)
    faults.append(runs.append)
    with busy("cpu", model=model, cache_dir=tmp_path) as classifier:
        assert answers(classifier.classify_many(IMAGES)) == ALL_ON_CPU
        status = classifier.engine.status()
    has_lost = any("ONNX Runtime labels" in note for note in status.notes)
    assert (status.precision, bool(runs)) == ("int8", not has_lost)
    assert faster == "really timed" or has_lost == (faster == "saved")


@pytest.mark.parametrize("flags", [[], ["--precision", "bf16"]])
def test_one_photo_does_not_load_openvino_and_nothing_loads_its_telemetry(colour_model, flags):
    arguments = (SAMPLE, "--providers", "cpu", *as_flags(colour_model), *flags)
    run = run_classify(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = [line.split("|")[-1].strip() for line in run.stderr.splitlines() if line.startswith("import time:")]
    assert ("red" in run.stdout, "openvino" in imported) == (True, bool(flags))
    assert [name for name in imported if name.startswith("openvino") and "telemetry" in name] == []
