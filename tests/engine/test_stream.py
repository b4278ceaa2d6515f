"""When `classify_many` takes from its source, and when it gives a result. The clock is the test's own."""

import threading
from types import SimpleNamespace

import pytest

from onnx_classify import Classifier
from onnx_classify.engine import stream

from ..support import BLUE, GREEN, RED, solid_image

PHOTO = solid_image(RED)


@pytest.fixture(scope="module")
def classifier(colour_model):
    with Classifier(**colour_model, providers="cpu") as classifier:
        yield classifier


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(stream, "monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def submitted(classifier, monkeypatch):
    """How many images went to the engine each time."""
    sizes, submit = [], classifier.engine.submit
    monkeypatch.setattr(classifier.engine, "submit", lambda items: sizes.append(len(items)) or submit(items))
    return sizes


def lead_of_the_source(classifier, clock, pauses):
    """For each result, how many later images the source had been asked for."""
    asked = []

    def camera():
        for pause in pauses:
            asked.append(threading.current_thread())
            clock.now += pause
            yield PHOTO

    leads = [len(asked) - done for done, _ in enumerate(classifier.classify_many(camera()), 1)]
    assert (len(leads), set(asked)) == (len(pauses), {threading.current_thread()})
    return leads


@pytest.mark.parametrize("pauses", [[10] * 60, [0] + [10] * 59, [10, 0, 0, 0, 0] * 12], ids=["slow", "ready", "bursts"])
def test_a_slow_source_gets_each_result_before_it_is_asked_again(classifier, clock, pauses):
    assert lead_of_the_source(classifier, clock, pauses) == [0] * 60


def test_a_source_that_slows_down_gets_what_was_waiting(classifier, clock):
    assert lead_of_the_source(classifier, clock, [0] * 200 + [10] * 5)[-5:] == [0] * 5


def test_a_fast_source_keeps_the_queue_full_also_after_a_pause(classifier, clock, submitted):
    leads = lead_of_the_source(classifier, clock, [10] + [0.0001] * 400)
    step = classifier.engine.status().max_batch_size
    assert set(submitted[40:-2]) == {step}
    assert min(leads[100:300]) >= 4 * step


def test_a_list_is_queued_in_full_steps_from_the_start(classifier, submitted):
    step = classifier.engine.status().max_batch_size
    assert len(list(classifier.classify_many([PHOTO] * 10 * step))) == 10 * step
    assert submitted[:10] == [step] * 10


def test_a_model_slower_than_the_source_does_not_hold_it_up(classifier, clock, monkeypatch):
    submit, held = classifier.engine.submit, []

    def answer_only_the_first(items):
        held.extend(items)
        return submit(items) if len(held) == 1 else [stream.Future(threading.Lock()) for _ in items]

    def camera():
        for _ in range(4):
            clock.now += 0.03
            yield PHOTO
        raise EOFError

    monkeypatch.setattr(classifier.engine, "submit", answer_only_the_first)
    with pytest.raises(EOFError):
        list(classifier.classify_many(camera()))
    assert len(held) == 4


def test_each_file_is_read_as_it_is_yielded(classifier, tmp_path):
    def snapshots():
        for colour in (RED, GREEN, BLUE) * 20:
            (tmp_path / "frame.jpg").write_bytes(solid_image(colour))
            yield tmp_path / "frame.jpg"

    assert [result.predictions[0].index for result in classifier.classify_many(snapshots())] == [0, 1, 2] * 20
