"""The ladder. Sessions are real; only a GPU, and its failures, are not."""

import threading

import onnx
import pytest
from onnx import TensorProto, helper

from onnx_classify import Classifier, ClassifyError
from onnx_classify.config.settings_loader import load_settings

from .fakes import OUT_OF_MEMORY
from .support import BLUE, GREEN, RED, solid_image, write_colour_model, write_model, write_residual_model

IMAGES = [solid_image(colour) for colour in (RED, GREEN, BLUE)] * 40
INDICES = [0, 1, 2] * 40


def busy(providers="gpu,cpu", **options):
    return Classifier.from_settings(load_settings(providers=providers, **options))


def answers(results):
    return [result.error.code if result.error else (result.provider, result.predictions[0].index) for result in results]


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


def fail_on_turn(device, turn, message):
    runs = iter(range(10**6))
    device.faults.append(lambda size: next(runs) == turn and message)


def test_a_provider_that_fails_during_a_run_is_left_and_the_images_run_again(colour_model, device, caplog):
    with Classifier(**colour_model, providers="gpu,cpu") as classifier:
        assert classifier.classify(IMAGES[0]).provider == "gpu"
        device.lost = True
        assert answers(classifier.classify_many(IMAGES)) == [("cpu", index) for index in INDICES]
        status = classifier.engine.status()
    assert (status.step_downs, status.passed_over) == (1, {"gpu": "it failed during a run: the device was lost"})
    assert len(warnings(caplog)) == 1


def test_with_no_rung_left_every_image_is_unavailable(colour_model, device):
    with Classifier(**colour_model, providers="gpu") as classifier:
        device.lost = True
        assert set(answers(classifier.classify_many(IMAGES))) == {"unavailable"}
        assert classifier.engine.status().provider is None


def test_a_step_down_never_picks_up_a_replaced_model_file(tmp_path, device):
    with Classifier(write_colour_model(tmp_path / "model.onnx"), providers="gpu,cpu") as classifier:
        write_colour_model(tmp_path / "model.onnx", batch="other", gain=-10.0)
        device.lost = True
        assert "has changed since it was loaded" in classifier.classify(IMAGES[0]).error.message


def test_a_step_down_never_picks_up_replaced_external_weights(tmp_path, device):
    path = write_residual_model(tmp_path / "model.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    with Classifier(path, providers="gpu,cpu") as classifier:
        (tmp_path / "weights").write_bytes(bytes((tmp_path / "weights").stat().st_size))
        device.lost = True
        assert "has changed since it was loaded" in classifier.classify(IMAGES[0]).error.message


def test_loading_a_lower_rung_is_not_taken_for_a_hang(colour_model, device):
    with busy("gpu,other-gpu", **colour_model) as classifier:
        busy_seconds = []

        def loading(plan):
            busy_seconds.append(classifier.engine.status().busy_seconds)
            device.faults.clear()

        device.on_open.append(loading)
        device.faults.append(lambda size: "it broke")
        assert classifier.classify(IMAGES[0]).provider == "other-gpu"
    assert busy_seconds == [0]


def test_an_inference_that_hangs_shows_as_busy(colour_model, device):
    with busy(**colour_model) as classifier:
        busy_seconds = []
        device.faults.append(lambda size: busy_seconds.append(classifier.engine.status().busy_seconds))
        classifier.classify(IMAGES[0])
        assert classifier.engine.status().busy_seconds == 0
    assert busy_seconds[0] > 0


def test_the_warm_up_runs_every_batch_size_but_only_once_there_is_work_for_them(colour_model, device):
    with Classifier(**colour_model, providers="gpu") as classifier:
        classifier.classify(IMAGES[0])
        assert ({size for _, size in device.events}, classifier.engine.status().decoder) == ({1}, "cpu")
        assert answers(classifier.classify_many(IMAGES)) == [("gpu", index) for index in INDICES]
        assert {size for _, size in device.events} == {1, 2, 4, 8, 16, 32}
        assert classifier.engine.status().decoder == "fake+cpu"


@pytest.mark.parametrize("turn", [1, 13], ids=["the first full batch", "the timed one at the end"])
def test_out_of_memory_during_the_warm_up_halves_the_batch(colour_model, device, turn):
    fail_on_turn(device, turn, OUT_OF_MEMORY)
    with busy(**colour_model) as classifier:
        status = classifier.engine.status()
    assert (status.provider, status.max_batch_size) == ("gpu", 16)
    assert status.notes == ["batches hold at most 16, since memory is short"]


@pytest.mark.parametrize(("fault", "code"), [(OUT_OF_MEMORY, "out_of_memory"), ("cuDNN is missing", "no_provider")])
def test_a_ladder_that_ends_for_lack_of_memory_says_so_in_its_code(colour_model, device, fault, code):
    device.faults.append(lambda size: fault)
    with pytest.raises(ClassifyError, match=fault) as raised:
        busy("gpu", **colour_model)
    assert raised.value.code == code


def test_out_of_memory_during_a_run_shrinks_the_batch_and_keeps_the_rung(colour_model, device):
    with busy(**colour_model) as classifier:
        # The first batch waits, so that the next is a large one.
        device.faults.append(lambda size: threading.Event().wait(0.02) or (size > 2 and OUT_OF_MEMORY))
        assert answers(classifier.classify_many(IMAGES[:24])) == [("gpu", index) for index in INDICES[:24]]
        assert classifier.engine.status().max_batch_size == 2


def test_a_passing_lack_of_memory_is_not_blamed_on_a_lone_image(colour_model, device):
    with busy(**colour_model) as classifier:
        fail_on_turn(device, 0, OUT_OF_MEMORY)
        assert answers([classifier.classify(IMAGES[1])]) == [("gpu", 1)]


def test_memory_that_keeps_running_out_is_not_retried_for_ever(colour_model, device):
    with busy(**colour_model) as classifier:
        runs = iter(range(10**6))
        device.faults.append(lambda size: next(runs) % 2 == 0 and OUT_OF_MEMORY)  # each check in between passes
        assert answers([classifier.classify(IMAGES[1])]) == ["unavailable"]


def test_a_rung_that_opens_but_cannot_infer_is_passed_over_with_one_warning(colour_model, device, caplog):
    device.faults.append(lambda size: "cuDNN is missing")
    with busy(**colour_model) as classifier:
        status = classifier.engine.status()
    assert (status.provider, status.passed_over) == ("cpu", {"gpu": "cuDNN is missing"})
    assert ["cuDNN is missing" in warning for warning in warnings(caplog)] == [True]


def test_only_listed_rungs_are_used(colour_model):
    with pytest.raises(ClassifyError, match=r"no listed provider.*cann: the installed ONNX Runtime has no CANN"):
        Classifier(**colour_model, providers="cann")


def test_a_batch_of_one_baked_into_a_dynamic_model_is_found_out(tmp_path, monkeypatch):
    # On a busy machine the model would seem slow enough for one image a core, and would never be given a batch.
    monkeypatch.setattr("onnx_classify.backends.cpu.cpu_runner._WORTH_A_THREAD_SECONDS", float("inf"))
    nodes = [
        helper.make_node("ReduceMean", ["input"], ["means"], axes=[2, 3]),
        helper.make_node("Reshape", ["means", "one_row"], ["logits"]),
    ]
    tensors = [("input", TensorProto.FLOAT, ["n", 3, 8, 8])], [("logits", TensorProto.FLOAT, ["n", 3])]
    with busy("cpu", model=write_model(tmp_path / "baked.onnx", nodes, *tensors, {"one_row": [1, -1]})) as classifier:
        assert answers(classifier.classify_many(IMAGES * 5)) == [("cpu", index) for index in INDICES * 5]
        assert classifier.engine.status().max_batch_size == 1


@pytest.mark.parametrize(
    "message",
    ["CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED"],
)
def test_cudnn_9s_shortages_count_as_such(colour_model, device, message):
    device.faults.append(lambda size: size > 16 and message)
    with busy(**colour_model) as classifier:
        assert classifier.engine.status().notes == ["batches hold at most 16, since memory is short"]


def test_a_full_batch_that_fails_is_halved_with_a_warning(colour_model, device, caplog):
    device.faults.append(lambda size: size > 8 and "the workspace is too small")
    with busy(**colour_model) as classifier:
        status = classifier.engine.status()
    assert (status.provider, status.max_batch_size, status.gains["batching"].used) == ("gpu", 8, True)
    assert ["at most 8, since a larger one failed: the workspace" in each for each in warnings(caplog)] == [True]


def test_a_rung_gives_its_memory_back_before_the_next_one_opens(colour_model, device):
    with busy("gpu,other-gpu", **colour_model) as classifier:
        closed = []
        device.faults.append(lambda size: "it broke")
        device.on_open.append(lambda plan: closed.extend(each.closed for each in device.runners + device.accelerators))
        device.on_open.append(lambda plan: device.faults.clear())
        assert classifier.classify(IMAGES[0]).provider == "other-gpu"
    assert closed == [True, True, True]


def test_a_rung_that_fails_its_first_inference_is_closed(colour_model, device):
    device.faults.append(lambda size: "cuDNN is missing")
    with busy(**colour_model):
        assert [runner.closed for runner in device.runners] == [True]


def test_closing_a_lost_device_may_hang_without_holding_up_the_next_rung(colour_model, device, monkeypatch):
    monkeypatch.setattr("onnx_classify.runtime._RELEASE_SECONDS", 0.05)
    with busy(**colour_model) as classifier:
        device.runners[0].close = (release := threading.Event()).wait
        device.lost = True
        assert classifier.classify(IMAGES[0]).provider == "cpu"
        release.set()


def test_the_status_says_why_each_gain_is_lacking(colour_model):
    with busy("cpu", **colour_model, max_batch_size=1) as classifier:
        gains = classifier.engine.status().gains
    assert list(gains) == ["batching", "gpu_decoding", "fp16", "fused", "cuda_graphs"]
    assert gains.pop("batching").why_not == "max_batch_size is 1"
    assert {(gain.used, "runs on cpu" in gain.why_not) for gain in gains.values()} == {(False, True)}


@pytest.mark.parametrize("providers", ["cpu", "gpu"])
def test_a_batch_of_one_is_freed_once_it_pays_and_clients_still_see_the_file(tmp_path, device, providers):
    model = write_colour_model(tmp_path / "one.onnx", batch=1)
    with Classifier(model, providers=providers, cache_dir=tmp_path / "cache") as classifier:
        classifier.classify(IMAGES[0])
        assert (tmp_path / "cache" / "shaped").exists() == (providers == "gpu")
        assert answers(classifier.classify_many(IMAGES * 3)) == [(providers, index) for index in INDICES * 3]
        assert classifier.engine.status().gains["batching"].used
        assert (classifier.spec.path, classifier.spec.fixed_batch_size) == (model, 1)
