"""A GPU's decoders within a `Classifier`: on a real GPU, and among the slow tests on an emulated one."""

import io

import numpy as np
import pytest
from PIL import Image

from onnx_classify import Classifier
from onnx_classify.config.settings import MIB, Limits
from onnx_classify.config.settings_loader import load_settings
from onnx_classify.engine.items import Item
from onnx_classify.errors import ConfigError
from onnx_classify.gpu.decoding import open_device_decoders
from onnx_classify.gpu.jpeg import pixel_check
from onnx_classify.images.formats.decode import decode, read_header

from ..fakes import Device, FakeRunner
from ..support import BLUE, GREEN, RED, SAMPLE, solid_image, write_colour_model
from . import emulation

pytestmark = pytest.mark.parametrize(
    "cupy",
    [pytest.param("emulated", marks=pytest.mark.slow), pytest.param("real", marks=pytest.mark.gpu)],
    indirect=True,
)

# The GPU reduces at most 23 times, so a photo that is decoded in full has a short side of 900 at most.
CROP = {"resize": "short_side", "resize_to": [40, 40], "filter": "bicubic"}


def photo(size, format="JPEG", orientation=1, mode="RGB", **options):
    buffer, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    with Image.open(SAMPLE) as image:
        image.convert(mode).resize(size, Image.Resampling.BICUBIC).save(buffer, format, exif=exif, **options)
    return buffer.getvalue()


def pictures(classifier, images):
    return [outcome.picture.astype(int) for _, outcome in classifier.outcomes(images, keep_picture=True)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_colour_model(tmp_path_factory.mktemp("gpu") / "colour.onnx")


@pytest.fixture(scope="module")
def busy(cupy, model):
    def open_decoders(runner, limits, threads):
        recipe, settings, budget = runner.plan.spec.recipe, runner.plan.settings, limits.device_decode_bytes
        return open_device_decoders(cupy, 0, recipe, settings, limits, budget=budget, cpu_threads=threads)

    def start(**options):
        return Classifier.from_settings(load_settings(model=model, recipe=CROP, providers="cuda", **options), "many")

    with pytest.MonkeyPatch.context() as patch:
        if cupy is emulation.cupy:
            Device().install(patch, "cuda")
            patch.setattr(FakeRunner, "open_decoders", open_decoders)
        yield start


@pytest.fixture(scope="module")
def on_gpu(busy):
    with busy(decoder="cuda") as classifier:
        status = classifier.engine.status()
        assert status.decoder == "cuda+cpu", status.notes
        yield classifier


@pytest.fixture(scope="module")
def on_cpu(model):
    with Classifier(model, recipe=CROP, providers="cpu") as classifier:
        yield classifier


def plain_jpegs():
    images = [photo((451, 301), orientation=turn, subsampling=2) for turn in range(1, 9)]
    images += [photo(size, subsampling=kind) for size in ((97, 64), (481, 640), (1201, 903)) for kind in (0, 1, 2)]
    kinds = [{"subsampling": 0, "quality": 100}, {"optimize": True}, {"restart_marker_rows": 1}, {"mode": "L"}]
    images += [photo(size, **kind) for size in ((33, 40), (640, 480)) for kind in kinds]
    return [*images, images[5] + images[4], photo((640, 480), restart_marker_blocks=1, icc_profile=bytes(100_000))]


def other_files():
    images = [photo((90, 60), progressive=True), photo((90, 60), mode="CMYK"), photo((90, 60), "PNG", orientation=6)]
    return [*images, photo((4000, 8), "PNG"), photo((90, 60))[:-2], photo((9, 7))]


@pytest.mark.parametrize(("decoder", "in_use"), [("auto", "cuda+cpu"), ("cuda", "cuda+cpu"), ("cpu", "cpu")])
def test_every_photo_gets_the_cpus_pixels_whoever_decodes_it(busy, on_cpu, decoder, in_use):
    images = [*plain_jpegs(), photo((4000, 3000), orientation=6), *other_files()] * 3
    with busy(decoder=decoder) as classifier:
        seen, status = pictures(classifier, images), classifier.engine.status()
    assert (status.decoder, status.notes) == (in_use, [])
    np.testing.assert_array_equal(seen, pictures(on_cpu, images))


def test_whole_jpegs_of_every_kind_stay_off_the_cpu(on_gpu):
    items = [Item(data, {}, header=read_header(data, Limits())) for data in plain_jpegs()]
    assert None not in on_gpu.engine._pool.decoders.accelerators[0].decode(items)


def test_other_files_are_decoded_as_on_the_cpu(on_gpu, on_cpu):
    np.testing.assert_array_equal(pictures(on_gpu, other_files()), pictures(on_cpu, other_files()))


def test_bad_images_get_the_cpus_errors_and_spare_their_neighbours(on_gpu):
    whole = SAMPLE.read_bytes()
    half = whole[: len(whole) // 2]
    cases = [(solid_image(RED, (64, 64)), 0), (half, "corrupt_image"), (solid_image(GREEN, (64, 64)), 1)]
    cases += [(half + b"\xff\xd9", "corrupt_image"), (b"text", "unsupported_format"), (solid_image(BLUE, (64, 64)), 2)]
    for repeats in (1, 100):
        results = on_gpu.classify_many([data for data, _ in cases] * repeats)
        found = [result.error.code if result.error else result.predictions[0].index for result in results]
        assert found == [expected for _, expected in cases] * repeats
    assert on_gpu.classify(half + b"\xff\xd9").error.code == "corrupt_image"


@pytest.mark.parametrize(
    "options", [{"subsampling": 0}, {"optimize": True}, {"restart_marker_blocks": 3}, {"mode": "L"}]
)
@pytest.mark.parametrize("size", [(333, 222), (1200, 900)])
def test_damage_gets_the_cpus_verdict(on_gpu, on_cpu, options, size):
    whole = photo(size, **options)
    chance = np.random.default_rng(0)
    images = [whole]
    for at, length in zip(chance.integers(700, len(whole) - 2, 60), chance.integers(1, 3000, 60), strict=True):
        gap = min(length, len(whole) - 2 - at)
        images += [whole[:at] + filling + whole[at + gap :] for filling in (b"", bytes(gap), chance.bytes(gap))]
    codes = [[result.error and result.error.code for result in side.classify_many(images)] for side in (on_gpu, on_cpu)]
    assert codes[0] == codes[1]
    assert codes[0][0] is None
    assert codes[0].count("corrupt_image") > 100


def test_restart_markers_out_of_place_are_refused(on_gpu):
    whole = photo((333, 222), restart_marker_blocks=100)
    interval = b"\xff\xdd\0\4\0"
    swapped = (
        whole.replace(b"\xff\xd0", b"\xff\xd7").replace(b"\xff\xd1", b"\xff\xd0").replace(b"\xff\xd7", b"\xff\xd1")
    )
    results = on_gpu.classify_many([whole, whole.replace(interval + bytes([100]), interval + bytes([140])), swapped])
    assert [result.error and result.error.code for result in results] == [None, "corrupt_image", "corrupt_image"]


def test_a_faulty_segment_that_the_picture_does_not_need_is_refused_as_on_the_cpu(on_gpu, on_cpu):
    head, scan, rest = photo((64, 48)).partition(b"\xff\xda")
    segments = [b"\xdd\0\5\0\1\0", b"\xc4\0\x14\7\1" + bytes(16), b"\xdb\0\x43\x09" + b"\1" * 64]
    for side in (on_gpu, on_cpu):
        results = side.classify_many([head + b"\xff" + segment + scan + rest for segment in segments])
        assert [result.error and result.error.code for result in results] == ["corrupt_image"] * 3


def test_the_cpu_decodes_and_says_so_where_the_memory_is_too_little(busy, caplog):
    with busy(decode_memory_bytes=MIB) as classifier:
        assert classifier.classify(solid_image(BLUE)).predictions[0].index == 2
        status = classifier.engine.status()
    assert (status.provider, status.decoder) == ("cuda", "cpu")
    assert "no room to decode" in status.notes[0]
    assert caplog.text.count("no room to decode") == 1


def test_the_cpu_decodes_and_says_so_where_the_gpus_pixels_would_differ(busy, monkeypatch, caplog):
    monkeypatch.setattr(pixel_check, "decode", lambda *arguments: decode(*arguments) ^ 1)
    with pytest.raises(ConfigError, match="differ from the CPU's"):
        busy(decoder="cuda")
    with busy() as classifier:
        assert classifier.classify(solid_image(BLUE)).predictions[0].index == 2
        assert classifier.engine.status().decoder == "cpu"
    assert caplog.text.count("differ from the CPU's") == 1
