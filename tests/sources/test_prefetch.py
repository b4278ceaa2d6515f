import itertools
import os
import sys

import psutil
import pytest

from onnx_classify import Classifier
from onnx_classify.config.settings import MIB, Limits
from onnx_classify.sources.files import Source
from onnx_classify.sources.prefetch import read_ahead

from ..support import BLUE, GREEN, RED, SAMPLE, solid_image

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems read files in the calling thread")


def readers():
    module = "onnx_classify.sources.prefetch_process"
    return [child for child in psutil.Process().children() if module in child.cmdline()]


def test_every_image_gets_the_result_that_it_gets_without(colour_model, tmp_path):
    whole = SAMPLE.read_bytes()
    contents = {
        "red.jpg": solid_image(RED),
        "green.png": solid_image(GREEN, format="PNG"),
        os.fsdecode(b"caf\xe9\n.jpg"): solid_image(BLUE, progressive=True),
        "cut.jpg": whole[:9000] + b"\xff\xd9",
        "empty.jpg": b"",
        "many_pixels.jpg": solid_image(RED, (1100, 1000)),
        "many_bytes.jpg": solid_image(RED).ljust(MIB, b"\0") + b"\xff\xd9",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    images = [*(tmp_path / name for name in contents), "missing.jpg", "", "a\0b", tmp_path, solid_image(BLUE)] * 20
    limits = {"max_bytes": MIB, "max_pixels": 1_000_000}
    with Classifier(**colour_model, **limits, providers="cpu") as classifier:
        loaded = list(read_ahead(images, Limits(**limits)))
        found, expected = ([r.to_dict() for r in classifier.classify_many(iter(x))] for x in (loaded, images))
    assert found == expected
    assert [type(image) is Source for image in loaded[:12]] == [True] * 6 + [False] * 6
    assert [bool(image.header) for image in loaded[:6]] == [True, False, True, True, False, False]


def test_a_file_that_does_not_end_in_its_end_marker_gets_the_same_result_too(colour_model, tmp_path):
    whole, paths = SAMPLE.read_bytes(), [tmp_path / name for name in ("trailer", "no marker", "cut")]
    for path, content in zip(paths, (whole + b"trailer", whole[:-2], whole[:9000]), strict=True):
        path.write_bytes(content)
    with Classifier(**colour_model, providers="cpu") as classifier:
        results = classifier.classify_many(read_ahead(paths, Limits()))
        assert [result.error and result.error.code for result in results] == [None, None, "corrupt_image"]


def test_large_files_after_small_ones_lose_nothing(tmp_path):
    (tmp_path / "small").write_bytes(b"s")
    (tmp_path / "large").write_bytes(large := os.urandom(9 * MIB))
    paths = [tmp_path / "small"] * 900 + [tmp_path / "large"] * 12
    contents = (x.content if type(x) is Source else x.read_bytes() for x in read_ahead(paths, Limits()))
    assert all(found == expected for found, expected in zip(contents, [b"s"] * 900 + [large] * 12, strict=True))


def test_pipes_and_descriptors_are_left_to_the_process_that_has_them(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    paths = [tmp_path / "pipe", "/dev/stdin", *(f"/dev/fd/{number}" for number in range(3, 100))]
    assert list(read_ahead(paths, Limits())) == paths


def test_stopping_early_leaves_no_process():
    loaded = read_ahead(itertools.repeat(SAMPLE), Limits())
    assert next(loaded).content == SAMPLE.read_bytes()
    assert readers()
    loaded.close()
    assert readers() == []


def test_the_files_of_a_killed_reader_are_left_to_the_caller(caplog):
    loaded = read_ahead([SAMPLE] * 2000, Limits())
    next(loaded)
    for process in readers():
        process.kill()
    rest = list(loaded)
    assert (len(rest), rest[-1]) == (1999, SAMPLE)
    assert "has died" in caplog.text


def test_closing_the_classifier_ends_the_readers_of_a_half_read_list(colour_model, monkeypatch):
    monkeypatch.setattr(Classifier, "_reading_ahead_pays", lambda self, count: True)  # it does only on a GPU
    with Classifier(**colour_model, providers="cpu") as classifier:
        results = classifier.classify_many([SAMPLE] * 5000)
        assert next(results).source == str(SAMPLE)
        assert readers()
    assert readers() == []
    with pytest.raises(RuntimeError, match="closed"):
        list(results)


def test_memory_is_used_again_but_never_while_a_file_in_it_is_held(tmp_path):
    paths = [tmp_path / f"{number}.jpg" for number in range(7)]
    for number, path in enumerate(paths):
        path.write_bytes(solid_image((number * 30, 0, 0)))
    held, blocks = [], set()
    for number, source in enumerate(read_ahead(paths * 1500, Limits())):
        blocks.add(source.content.obj.offset)
        if number % 3000 == 0:
            held.append(source)
    assert [bytes(source.content) for source in held] == [paths[number * 3000 % 7].read_bytes() for number in range(4)]
    assert len(blocks) < 20


def test_reading_ahead_goes_on_when_large_files_follow_small_ones(tmp_path):
    (tmp_path / "small").write_bytes(b"s")
    (tmp_path / "large").write_bytes(solid_image(RED).ljust(4 * MIB, b"\0"))
    paths = [tmp_path / "small"] * 200 + [tmp_path / "large"] * 900
    assert [type(image) for image in read_ahead(paths, Limits())][-30:] == [Source] * 30
