"""How files pass to the decoding processes, which a thread stands in for here."""

import threading

import pytest

from onnx_classify.engine.items import Item
from onnx_classify.images.decoders.cpu_decoder import CpuDecoder

from ..fakes import FakeAccelerator, FakeRunner
from ..support import BLUE, GREEN, RED, solid_image
from ..test_runtime import answers, busy
from .test_scheduling import TOP, indices, until

JPEG, PNG, PROGRESSIVE = solid_image(RED), solid_image(GREEN, format="PNG"), solid_image(BLUE, progressive=True)


class HeldDecoder(CpuDecoder):
    on_device, max_images = True, 8
    closed = gives_up = False

    def __init__(self, recipe, limits, release):
        super().__init__(recipe, limits, may_reduce=True)
        self.release, self.files = release, []

    def decode(self, images):
        self.files += [item.image for item in images]
        self.release.wait()
        return [None] * len(images) if self.gives_up else super().decode(images)

    def close(self):
        self.closed = True


@pytest.fixture
def release():
    return threading.Event()


@pytest.fixture(params=["with accelerators", "without"])
def processes(request, device, monkeypatch, release):
    opened, open_decoders = [], FakeRunner.open_decoders

    def with_processes(runner, limits, threads):
        opened[:] = [HeldDecoder(runner.plan.spec.recipe, limits, release) for _ in range(3)]
        decoders = open_decoders(runner, limits, threads)._replace(processes=list(opened))
        return decoders._replace(accelerators=[]) if request.param == "without" else decoders

    monkeypatch.setattr(FakeRunner, "open_decoders", with_processes)
    return opened


def test_slow_files_spread_over_the_processes_and_do_not_hold_up_jpegs(colour_model, processes, release):
    with busy(**colour_model, max_batch_size=1) as classifier:
        try:
            futures = classifier.engine.submit([Item(data, TOP) for data in [PNG, JPEG, PROGRESSIVE] * 20])
            until(lambda: all(future.outcome for future in futures[1::3]) and all(each.files for each in processes))
            assert sum(future.outcome is None for future in futures) == 40
        finally:
            release.set()
        assert indices(futures) == [1, 0, 2] * 20
    assert {data for each in processes for data in each.files} == {PNG, PROGRESSIVE}
    assert all(each.closed for each in processes)


def test_what_the_processes_leave_is_decoded_by_the_threads(colour_model, processes, release, monkeypatch):
    monkeypatch.setattr(HeldDecoder, "gives_up", True)
    release.set()
    with busy(**colour_model) as classifier:
        assert answers(classifier.classify_many([PNG, b"?"])) == [("gpu", 1), "unsupported_format"]
    assert sorted(data for each in processes for data in each.files) == sorted([PNG, b"?"])


@pytest.mark.parametrize("processes", ["with accelerators"], indirect=True)
def test_many_progressive_jpegs_go_to_an_accelerator_and_few_to_the_processes(
    colour_model, device, processes, release, monkeypatch
):
    monkeypatch.setattr(FakeAccelerator, "takes_progressive", property(lambda self: self is device.accelerators[-1]))
    narrow = solid_image(GREEN, (16, 40), progressive=True)
    release.set()
    with busy(**colour_model) as classifier:
        assert indices(classifier.engine.submit([Item(PROGRESSIVE, TOP) for _ in range(7)])) == [2] * 7
        assert PROGRESSIVE not in device.decoded
        files = [narrow, *[PROGRESSIVE] * 7]
        assert indices(classifier.engine.submit([Item(data, TOP) for data in files])) == [1, *[2] * 7]
    assert device.decoded.count(PROGRESSIVE) == 7
    assert [data for each in processes for data in each.files].count(narrow) == 1


@pytest.mark.parametrize("processes", ["with accelerators"], indirect=True)
def test_progressive_jpegs_on_an_accelerator_do_not_hold_up_baseline_ones(
    colour_model, device, processes, release, monkeypatch
):
    monkeypatch.setattr(FakeAccelerator, "takes_progressive", property(lambda self: self is device.accelerators[-1]))
    device.on_decode.append(lambda _, images: images[0].header.progressive and release.wait())
    with busy(**colour_model, max_batch_size=1) as classifier:
        try:
            futures = classifier.engine.submit([Item(data, TOP) for data in [PROGRESSIVE] * 30 + [JPEG] * 30])
            until(lambda: all(future.outcome for future in futures[30:]))
            assert not any(future.outcome for future in futures[:30])
        finally:
            release.set()
        assert indices(futures) == [2] * 30 + [0] * 30


@pytest.mark.parametrize("processes", ["with accelerators"], indirect=True)
def test_an_accelerator_makes_no_more_progressive_pictures_at_once_than_may_wait_for_the_model(
    colour_model, device, processes, release, monkeypatch
):
    monkeypatch.setattr(FakeAccelerator, "takes_progressive", property(lambda self: self is device.accelerators[-1]))
    monkeypatch.setattr(FakeAccelerator, "max_images", 1000)
    sizes = []
    device.on_decode.append(lambda _, images: sizes.append(len(images)) or release.wait())
    with busy(**colour_model) as classifier:
        queues = classifier.engine._queues
        try:
            futures = classifier.engine.submit([Item(PROGRESSIVE, TOP) for _ in range(400)])
            until(lambda: sizes and not (queues._encoded or queues._decoding))
        finally:
            release.set()
        assert indices(futures) == [2] * 400
        assert max(sizes) == queues._capacity
