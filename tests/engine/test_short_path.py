"""An engine that does its work on its caller's thread, on a fake GPU."""

import threading
import time

import pytest

from onnx_classify.engine import short_path
from onnx_classify.engine.items import Item
from onnx_classify.images.decoders.cpu_decoder import CpuDecoder
from onnx_classify.images.formats.jpeg import plain_header

from ..fakes import OUT_OF_MEMORY, FakeRunner
from ..support import BLUE, GREEN, RED, SAMPLE, solid_image
from ..test_runtime import busy, fail_on_turn, warnings
from .test_scheduling import TOP, indices, until

JPEGS = [solid_image(colour) for colour in (RED, GREEN, BLUE)]
PNG = solid_image(BLUE, format="PNG")


def item_of(image, heads=TOP):
    return Item(image, heads, header=plain_header(image, 10**8))


def submit(engine, *images, heads=TOP):
    items = [item_of(image, heads) for image in images]
    engine.short_path.choose(items)
    return engine.submit(items)


def step_to_the_end(engine):
    while engine.short_path.is_open:
        engine.short_path.step()


def run(engine, *images, heads=TOP):
    futures = submit(engine, *images, heads=heads)
    assert engine.short_path.is_open
    step_to_the_end(engine)
    return futures


@pytest.fixture
def patient(monkeypatch):
    """No limit in seconds is met, however busy the host is, and a pause lasts."""
    for name in ("_QUICK_SECONDS", "_HANDOVER_SECONDS", "_PAUSE_SECONDS"):
        monkeypatch.setattr(short_path, name, 30)


@pytest.fixture
def engine(colour_model, device, patient):
    with busy(**colour_model) as classifier:
        device.events.clear()
        yield classifier.engine
        step_to_the_end(classifier.engine)


def test_the_callers_thread_does_all_the_work_and_gets_the_usual_answers(engine, device):
    threads = []
    device.faults.append(lambda size: threads.append(threading.current_thread()))
    here = [future.outcome for future in run(engine, *JPEGS)]
    assert threads == [device.accelerators[0].thread] == [threading.current_thread()]
    queued = [future.result() for future in engine.submit([item_of(image) for image in JPEGS])]
    assert [(each.provider, each.values) for each in here] == [("gpu", each.values) for each in queued]


def test_a_batch_is_decoded_and_launched_while_the_one_before_it_runs(engine, device):
    device.on_decode.append(lambda _, images: device.events.append(("decode", len(images))))
    first = submit(engine, JPEGS[0])
    engine.short_path.step()
    second = submit(engine, *JPEGS[1:])
    engine.short_path.step()
    assert device.events == [("decode", 1), ("launch", 1), ("decode", 2), ("launch", 2), ("wait", 1)]
    assert (first[0].outcome is not None, engine.status().queued_images) == (True, 2)
    step_to_the_end(engine)
    assert indices(first + second) == [0, 1, 2]


def test_more_than_one_pass_of_the_decoder_is_answered_in_order(engine):
    assert indices(run(engine, *JPEGS * 20)) == [0, 1, 2] * 20


@pytest.mark.parametrize(
    "images", [[PNG], [JPEGS[0] + bytes(2**20)], JPEGS * 33], ids=["PNG", "large", "over three batches"]
)
def test_other_formats_large_files_and_floods_go_to_the_threads(engine, images):
    futures = submit(engine, *images)
    assert not engine.short_path.is_open
    assert len(indices(futures)) == len(images)


def test_many_files_of_middling_size_go_to_the_threads(engine):
    futures = submit(engine, *[JPEGS[1].ljust(900_000, b"\0")] * 90)
    assert (engine.short_path.is_open, indices(futures)) == (False, [1] * 90)


def test_a_flood_closes_the_path_until_a_pause_is_over(engine, monkeypatch):
    futures = submit(engine, JPEGS[2])
    engine.short_path.step()
    futures += submit(engine, *JPEGS * 33)
    assert (engine.short_path.is_open, indices(futures)) == (False, [2, *[0, 1, 2] * 33])
    futures = submit(engine, JPEGS[1])
    assert (engine.short_path.is_open, indices(futures)) == (False, [1])
    monkeypatch.setattr(short_path, "perf_counter", lambda: time.perf_counter() + 31)
    assert indices(run(engine, JPEGS[1])) == [1]


@pytest.mark.parametrize("patch", [(short_path, "_QUICK_SECONDS", 0), (FakeRunner, "can_change_threads", False)])
def test_a_slow_model_and_one_that_is_bound_to_its_thread_keep_to_the_threads(engine, monkeypatch, patch):
    monkeypatch.setattr(*patch)
    futures = submit(engine, JPEGS[1])
    assert (engine.short_path.is_open, indices(futures)) == (False, [1])


@pytest.mark.parametrize("ends_in_time", [True, False])
def test_the_path_opens_only_once_the_models_thread_has_ended_its_batch(engine, device, monkeypatch, ends_in_time):
    running, release = threading.Event(), threading.Event()
    device.faults.append(lambda size: running.set() or not release.wait())
    [earlier] = engine.submit([item_of(JPEGS[2])])
    running.wait()
    if ends_in_time:
        threading.Timer(0.05, release.set).start()
    else:
        monkeypatch.setattr(short_path, "_HANDOVER_SECONDS", 0.01)
    futures = submit(engine, JPEGS[1])
    assert engine.short_path.is_open == (earlier.outcome is not None) == ends_in_time
    release.set()
    step_to_the_end(engine)
    assert indices([earlier, *futures]) == [2, 1]


def test_a_slow_file_on_the_cpu_does_not_hold_up_the_jpegs_beside_it(engine, monkeypatch):
    release, decode = threading.Event(), CpuDecoder.decode

    def slowly(decoder, images):
        assert images[0].image != PNG or release.wait(30)
        return decode(decoder, images)

    monkeypatch.setattr(CpuDecoder, "decode", slowly)
    slow, *quick = run(engine, PNG, JPEGS[0]) + run(engine, JPEGS[1])
    assert [future.outcome is None for future in (slow, *quick)] == [True, False, False]
    release.set()
    assert indices([slow, *quick]) == [2, 0, 1]


def test_a_picture_from_the_cpu_waits_for_the_next_step(engine, device):
    futures = submit(engine, PNG, JPEGS[0])
    engine.short_path.step()
    time.sleep(0.1)
    assert [kind for kind, _ in device.events] == ["launch"]
    step_to_the_end(engine)
    assert indices(futures) == [2, 0]


def test_files_that_the_accelerator_leaves_go_on_to_the_cpu(engine):
    cut, small = run(engine, SAMPLE.read_bytes()[:9000] + b"\xff\xd9", solid_image(GREEN, (16, 16)))
    assert (cut.result().code, indices([small])) == ("corrupt_image", [1])


def test_heads_that_need_the_picture_get_it(engine):
    [future] = run(engine, JPEGS[0], heads={**TOP, "preview": True})
    assert future.result().values["preview"].startswith("data:image/jpeg")


def test_a_cancelled_image_is_not_run(engine, device):
    futures = submit(engine, *JPEGS)
    futures.pop(1).cancel()
    step_to_the_end(engine)
    assert (indices(futures), device.decoded) == ([0, 2], JPEGS[::2])


@pytest.mark.parametrize("stage", ["on_decode", "faults"])
def test_a_gpu_that_is_lost_meanwhile_is_left_with_a_warning(engine, device, caplog, stage):
    def lose(*_):
        device.lost = True
        device.require()

    futures = submit(engine, JPEGS[0])
    engine.short_path.step()
    getattr(device, stage).append(lose)
    futures += run(engine, *JPEGS[1:])
    assert (indices(futures), {future.result().provider for future in futures}) == ([0, 1, 2], {"cpu"})
    assert any("now runs on cpu" in warning for warning in warnings(caplog))


def test_a_batch_that_fails_runs_again_on_the_models_thread(engine, device):
    threads = []
    device.faults.append(lambda size: threads.append(threading.current_thread().name))
    fail_on_turn(device, 0, OUT_OF_MEMORY)
    assert indices(run(engine, *JPEGS)) == [0, 1, 2]
    assert threads == ["MainThread", "classify-model"]


def test_closing_waits_for_the_batch_under_way(engine, device):
    futures = submit(engine, JPEGS[2])
    engine.short_path.step()
    (closer := threading.Thread(target=engine.close)).start()
    closer.join(0.1)
    assert not device.runners[-1].closed
    step_to_the_end(engine)
    until(lambda: device.runners[-1].closed)
    assert indices(futures) == [2]
