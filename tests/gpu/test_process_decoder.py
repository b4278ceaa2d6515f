"""Decoding in other processes. Each test runs on an emulation of CUDA, and on a real GPU where there is one."""

import contextlib
import io
import os
import signal
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from PIL import Image

from onnx_classify.config.settings import MIB, Limits
from onnx_classify.core.recipe import Recipe
from onnx_classify.errors import ImageError
from onnx_classify.gpu import process_decoder
from onnx_classify.gpu.decoding_process import FileDecoder
from onnx_classify.gpu.device import DevicePicture, compile_source
from onnx_classify.gpu.pixel_uploads import Uploads
from onnx_classify.gpu.process_decoder import open_process_decoders
from onnx_classify.gpu.resizing import Fitting
from onnx_classify.images.decoders.cpu_decoder import CpuDecoder, shared_budget
from onnx_classify.images.formats.profiles import SRGB

from ..photo_files import exif, icc_profile, png, png_chunk
from .jpeg.files import photo, with_pillow

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows decodes on threads")

RECIPE = Recipe(size=(24, 40), resize="short_side", resize_to=(44, 44), filter="bicubic")
CRASHING = """
import os, sys, time
from onnx_classify.gpu import decoding_process as program
read_header = program.read_header
faults = {b"crash": lambda *_: os.kill(os.getpid(), 9), b"hang": lambda *_: time.sleep(100)}
program.read_header = lambda data, limits: faults.get(data, read_header)(data, limits)
program._LONGEST_BATCH_SECONDS = 2
program.serve(*map(int, sys.argv[1:]))
"""


def items(files):
    return [SimpleNamespace(image=data, header=None, recipe=None) for data in files]


def processes():
    children = psutil.Process().children()
    return {each for each in children if process_decoder._PROGRAM in (each.as_dict(["cmdline"])["cmdline"] or ())}


def assert_as_on_the_cpu(decoder, files):
    on_cpu, outcomes = CpuDecoder(RECIPE, Limits(), may_reduce=True), []
    for start in range(0, len(files), decoder.max_images):
        outcomes += decoder.decode(items(files[start : start + decoder.max_images]))
    for number, (found, expected) in enumerate(zip(outcomes, on_cpu.decode(items(files)), strict=True)):
        if isinstance(expected, ImageError):
            assert (found.code, found.message) == (expected.code, expected.message), number
        else:
            assert np.array_equal(found, expected), number
    return outcomes


def filtered_png(width, height, channels, chance, *chunks, filters=5, extra=0):
    """Any bytes make a picture, so long as each row begins with a filter's number."""
    rows = chance.integers(0, 256, (height + extra, 1 + width * channels), np.uint8)
    rows[:, 0] = chance.integers(0, filters, len(rows))
    head = png(width, height, [], *chunks, colour_type=2 if channels == 3 else 6).partition(b"IDAT")[0][:-4]
    return head + png_chunk(b"IDAT", zlib.compress(rows.tobytes())) + png_chunk(b"IEND", b"")


@pytest.fixture(scope="module")
def uploads(cupy):
    return Uploads(Fitting(cupy, 0, RECIPE), MIB)


@pytest.fixture(scope="module")
def decoder(uploads):
    with contextlib.closing(open_process_decoders(uploads, Limits(), may_reduce=True, count=2)[0]) as opened:
        yield opened


def test_every_format_gets_the_cpus_picture_from_the_gpu(decoder):
    pixels, clear = photo(160, 130), np.dstack([photo(160, 130), photo(160, 130)[..., 0]])
    files = [with_pillow(pixels, progressive=True, exif=exif(turn)) for turn in (1, 3, 6)]
    files += [with_pillow(photo(500, 460), progressive=True), with_pillow(pixels, "WEBP", lossless=True)]
    for format in ("PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP"):
        files += [with_pillow(each, format) for each in (pixels, clear, pixels[..., 1])]
    files += [with_pillow(each, "PNG", exif=exif(turn)) for turn in range(2, 9) for each in (pixels, clear)]
    files.append(with_pillow(pixels, "PNG", icc_profile=icc_profile(lambda value: value, SRGB)))
    assert {type(each) for each in assert_as_on_the_cpu(decoder, files)} == {DevicePicture}


def test_what_the_gpu_cannot_resize_comes_back_resized_and_bad_files_get_their_errors(decoder):
    whole = with_pillow(photo(90, 60), "PNG")
    files = [with_pillow(photo(400, 300), "PNG"), with_pillow(photo(900, 9), "PNG"), whole[:900], b"text", whole]
    kinds = [type(each) for each in assert_as_on_the_cpu(decoder, files)]
    assert kinds == [np.ndarray, np.ndarray, ImageError, ImageError, DevicePicture]


@pytest.mark.parametrize("channels", [3, 4])
def test_the_gpu_undoes_every_filter_of_a_png_as_pillow_does(cupy, channels):
    chance, size = np.random.default_rng(channels), (530, 24)
    recipe = Recipe(size=size, filter="cv2_nearest")
    data, buffer = filtered_png(size[1], size[0], channels, chance), np.empty(MIB, np.uint8)
    [staged] = FileDecoder(buffer, recipe, Limits(), True).decode([data], 10**9)
    assert staged.filtered == (24, 530, channels)
    [picture] = Uploads(Fitting(cupy, 0, recipe), MIB).resize(buffer.ctypes.data, [staged])
    with Image.open(io.BytesIO(data)) as image:
        page = Image.new("RGB", image.size, "white")
        page.paste(image, mask=image.convert("RGBA"))
    np.testing.assert_array_equal(picture, page)


def test_the_first_pngs_of_several_threads_share_one_kernel(cupy, monkeypatch):
    compiled, buffer = [], np.empty(MIB, np.uint8)

    def compile_slowly(*arguments):
        compiled.append(kernel := compile_source(*arguments))
        time.sleep(0.2)
        return kernel

    monkeypatch.setattr("onnx_classify.gpu.pixel_uploads.compile_source", compile_slowly)
    staged = FileDecoder(buffer, RECIPE, Limits(), True).decode([with_pillow(photo(50, 40), "PNG")], 10**9)
    uploads = Uploads(Fitting(cupy, 0, RECIPE), MIB)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda _: uploads.resize(buffer.ctypes.data, staged), range(2))
    np.testing.assert_array_equal(first, second)
    assert len(compiled) == 1


def test_an_odd_or_damaged_png_gets_the_cpus_verdict(decoder):
    chance = np.random.default_rng(0)
    files = [filtered_png(9, 8, 3, chance, extra=extra) for extra in (-1, 1)]
    files += [filtered_png(9, 30, 3, chance, filters=6), filtered_png(1, 1, 4, chance)]
    files.append(png(1, 2, [bytes(3), b"abc"], png_chunk(b"tRNS", bytes(6)), colour_type=2))
    whole = with_pillow(photo(12, 10), "PNG")
    head, stream = whole[:33], whole[41:-16]
    for at in [*range(4), *chance.integers(len(stream), size=40), *range(len(stream) - 5, len(stream))]:
        changed = stream[:at] + bytes([stream[at] ^ 1 << chance.integers(8)]) + stream[at + 1 :]
        files += [head + png_chunk(b"IDAT", each) + whole[-12:] for each in (changed, stream[:at])]
    files += [whole[:-12], whole[:-13] + b"\0", head + png_chunk(b"IDAT", b"") + whole[33:], head + whole[8:]]
    assert {type(each) for each in assert_as_on_the_cpu(decoder, files)} == {DevicePicture, ImageError}


def test_a_process_that_was_ended_while_idle_fails_no_image(decoder):
    files = [with_pillow(photo(50, 40), "WEBP")]
    decoder.decode(items(files))
    [process] = processes()
    os.kill(process.pid, signal.SIGKILL)
    assert_as_on_the_cpu(decoder, files)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [b"crash", b"hang"])
def test_a_fault_fails_only_its_image_and_closing_ends_the_process(uploads, tmp_path, monkeypatch, fault):
    (tmp_path / "crashing_decoder.py").write_text(CRASHING)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(process_decoder, "_PROGRAM", "crashing_decoder")
    good, decoders = (
        with_pillow(photo(50, 40), "PNG"),
        open_process_decoders(uploads, Limits(), may_reduce=True, count=3),
    )
    assert not processes()
    before, crashed, after = decoders[0].decode(items([good, fault, good]))
    assert crashed.code == "inference_failed"
    np.testing.assert_array_equal([before, after], assert_as_on_the_cpu(decoders[1], [good, good]))
    assert len(processes()) == 1
    decoders[2].close()
    assert not processes()


def test_files_are_left_to_the_threads_where_no_process_starts(uploads, monkeypatch, caplog):
    monkeypatch.setattr(process_decoder, "_PROGRAM", "no_such_program")
    for each in open_process_decoders(uploads, Limits(), may_reduce=True, count=2):
        assert each.decode(items([b"one", b"two"])) == [None, None]
    assert caplog.text.count("no process starts") == 1


def test_a_large_file_waits_for_the_memory_that_the_engines_threads_hold(decoder, monkeypatch):
    total = Limits().host_decode_bytes
    budget, asked, is_waiting = shared_budget(total), [], threading.Event()

    def reserve(size):
        asked.append(size)
        if size > MIB:
            is_waiting.set()
        return budget.reserve(size)

    monkeypatch.setattr(decoder, "_share", MIB // 2)
    monkeypatch.setattr(decoder, "_budget", SimpleNamespace(reserve=reserve))
    files = [with_pillow(photo(*size), "WEBP") for size in ((400, 300), (50, 40))]
    with ThreadPoolExecutor(1) as thread:
        with budget.reserve(total - MIB):
            work = thread.submit(assert_as_on_the_cpu, decoder, files)
            assert is_waiting.wait(60)
            with pytest.raises(TimeoutError):
                work.result(0.1)
        work.result()
    assert len(asked) == 2
    assert asked[1] > 3 * 400 * 300
