"""How images pass between decoders and batches, on a fake GPU."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from onnx_classify import Classifier
from onnx_classify.engine.items import Item
from onnx_classify.engine.queues import Queues
from onnx_classify.errors import ConfigError
from onnx_classify.images.decoders.cpu_decoder import CpuDecoder
from onnx_classify.images.decoders.decoder import Decoders

from ..support import BLUE, GREEN, RED, SAMPLE, solid_image
from ..test_runtime import IMAGES, INDICES, answers, busy, warnings

TOP = {"predictions": 1}


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def indices(futures):
    return [future.result().values["predictions"][0][0] for future in futures]


def test_the_accelerator_gets_the_jpegs_that_it_takes_and_the_cpu_the_rest(colour_model, device):
    taken, doubted = solid_image(RED), SAMPLE.read_bytes()[:9000] + b"\xff\xd9"
    others = [solid_image(GREEN, (16, 16)), solid_image(BLUE, format="PNG"), solid_image(BLUE, progressive=True), b"?"]
    with busy(**colour_model) as classifier:
        found = answers(classifier.classify_many([taken, doubted, *others]))
    assert found == [("gpu", 0), "corrupt_image", ("gpu", 1), ("gpu", 2), ("gpu", 2), "unsupported_format"]
    assert sorted(device.decoded) == sorted([taken, doubted])
    assert [accelerator.closed for accelerator in device.accelerators] == [True, True]


def test_the_cpu_joins_in_only_while_the_accelerators_are_behind(colour_model, device):
    release = threading.Event()
    device.on_decode.append(lambda decoder, images: release.wait())
    with busy(**colour_model) as classifier:
        futures = classifier.engine.submit([Item(image, TOP) for image in IMAGES])
        # Each accelerator holds 8, and as many again are left for them.
        until(lambda: sum(future.outcome is not None for future in futures) >= len(IMAGES) - 32)
        release.set()
        assert indices(futures) == INDICES
    assert 24 < len(device.decoded) <= 32


def test_pictures_do_not_pile_up_behind_a_slow_model(colour_model, device):
    release = threading.Event()
    with busy(**colour_model) as classifier:
        device.faults.append(lambda size: not release.wait())
        futures = classifier.engine.submit([Item(image, TOP) for image in IMAGES * 5])
        until(lambda: len(device.decoded) > 60)
        time.sleep(0.1)
        held = len(device.decoded)
        release.set()
        assert indices(futures) == INDICES * 5
    assert held <= 5 * 32  # three batches wait, behind the two that are launched


def test_a_failing_accelerator_hands_over_to_the_cpu_and_says_so_once(colour_model, device, caplog):
    device.on_decode.append(lambda decoder, images: 1 / 0)
    with busy(**colour_model) as classifier:
        assert answers(classifier.classify_many(IMAGES)) == [("gpu", index) for index in INDICES]
        status = classifier.engine.status()
    assert (status.decoder, len(warnings(caplog))) == ("cpu", 1)
    assert "division by zero" in status.notes[0]
    assert not any(accelerator.closed for accelerator in device.accelerators)


def test_a_decoder_that_the_user_chose_decodes_even_a_single_photo(colour_model, device, caplog):
    with Classifier(**colour_model, providers="gpu", decoder="cuda") as classifier:
        classifier.classify(solid_image(RED))
    assert (device.decoded, warnings(caplog)) == ([solid_image(RED)], [])


def test_a_chosen_decoder_is_an_error_if_the_ladder_falls_to_the_cpu(colour_model, device):
    device.on_open.append(lambda plan: 1 / 0)
    threads = threading.active_count()
    with pytest.raises(ConfigError, match="--decoder cuda cannot be used"):
        Classifier(**colour_model, providers="gpu,cpu", decoder="cuda")
    assert threading.active_count() <= threads


def test_a_variable_for_a_decoder_draws_only_a_warning_where_no_gpu_is_listed(colour_model, caplog, monkeypatch):
    monkeypatch.setenv("CLASSIFY_DECODER", "cuda")
    with Classifier(**colour_model, providers="cpu") as classifier:
        assert classifier.classify(solid_image(BLUE)).predictions[0].index == 2
    assert caplog.text.count("--decoder cuda cannot be used, so the CPU decodes") == 1


def test_a_failure_of_the_cpus_own_decoder_is_not_retried_for_ever(colour_model, monkeypatch):
    monkeypatch.setattr(CpuDecoder, "decode", lambda self, images: 1 / 0)
    with busy("cpu", **colour_model) as classifier:
        assert answers([classifier.classify(IMAGES[0])]) == ["inference_failed"]


def test_a_step_down_ends_the_earlier_rungs_decoders(colour_model, device):
    with busy("gpu,other-gpu", **colour_model) as classifier:
        classifier.classify(IMAGES[0])
        earlier = list(device.accelerators)
        device.faults.append(lambda size: "it broke")
        device.on_open.append(lambda plan: device.faults.clear())
        classifier.classify(IMAGES[0])
        used = []
        device.on_decode.append(lambda decoder, images: used.append(decoder))
        assert answers(classifier.classify_many(IMAGES)) == [("other-gpu", index) for index in INDICES]
        until(lambda: not any(each.thread.is_alive() for each in earlier if hasattr(each, "thread")))
    assert used
    assert not set(used) & set(earlier)


def queue_behind_a_held_batch(classifier, device):
    """Lets the model go on only when three full batches are decoded."""
    release = threading.Event()
    device.faults.append(lambda size: not release.wait())
    device.events.clear()
    futures = classifier.engine.submit([Item(IMAGES[0], TOP)])
    until(lambda: ("wait", 1) in device.events)
    futures += classifier.engine.submit([Item(image, TOP) for image in IMAGES[1:97]])
    until(lambda: len(classifier.engine._queues._decoded) == 96)
    return futures, release


def test_the_next_batch_is_launched_while_one_runs(colour_model, device):
    with busy(**colour_model) as classifier:
        futures, release = queue_behind_a_held_batch(classifier, device)
        release.set()
        assert indices(futures) == INDICES[:97]
    assert [step for step, size in device.events if size == 32] == [
        "launch",
        "launch",
        "wait",
        "launch",
        "wait",
        "wait",
    ]


@pytest.mark.parametrize("loses_the_device", [False, True])
def test_a_batch_that_queued_behind_a_failed_one_runs_again(colour_model, device, loses_the_device):
    def fail_once(size):
        if size == 32:
            device.faults.clear()
            device.lost = loses_the_device
            return "it broke"
        return None

    with busy(**colour_model) as classifier:
        futures, release = queue_behind_a_held_batch(classifier, device)
        device.faults.append(fail_once)
        release.set()
        assert indices(futures) == INDICES[:97]
    assert {future.result().provider for future in futures[1:]} == {"cpu" if loses_the_device else "gpu"}


def test_a_picture_alone_never_reaches_the_model(colour_model, device):
    with busy(**colour_model) as classifier:
        device.events.clear()
        [(_, answer)] = classifier.outcomes([IMAGES[2]], heads={}, keep_picture=True)
    assert (answer.picture.shape, answer.picture[0, 0].argmax(), device.events) == ((32, 32, 3), 2, [])


def test_a_classifier_that_is_dropped_is_freed(colour_model):
    threads = set(threading.enumerate())
    classifier = Classifier(**colour_model, providers="cpu")
    results, engine = classifier.classify_many(IMAGES), weakref.ref(classifier.engine)
    del classifier
    assert answers(results) == [("cpu", index) for index in INDICES]
    del results
    until(lambda: gc.collect() >= 0 and engine() is None)
    until(lambda: set(threading.enumerate()) <= threads)


def test_all_decoders_work_only_while_the_model_is_short_of_pictures():
    queues, decoders = Queues(), [SimpleNamespace(max_images=1, max_bytes=100, number=number) for number in range(9)]
    queues.configure(Decoders(decoders), capacity=18)
    queues.add([Item(b"photo", TOP)] * 40)
    first = [job for decoder in decoders for job in queues.take_for_cpu(decoder)]
    queues.finish_decoding("usual", len(first), first, [], [])
    with ThreadPoolExecutor(len(decoders)) as threads:
        try:
            taken = [threads.submit(queues.take_for_cpu, decoder) for decoder in decoders]
            until(lambda: sum(each.done() for each in taken) >= 3)
            time.sleep(0.05)
            assert sum(each.done() for each in taken) == 3
            queues.take_batch(lambda waiting: waiting, wait=False)
            until(lambda: all(each.done() for each in taken))
        finally:
            queues.configure(Decoders([]), 0)
