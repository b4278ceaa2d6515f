"""The decoder against the CPU's. Each test runs on an emulation of CUDA, and on a real GPU where there is one."""

import functools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from onnx_classify.config.settings import MIB, Limits
from onnx_classify.core.recipe import Recipe
from onnx_classify.errors import ImageError, ProviderError
from onnx_classify.gpu.device import pinned_array
from onnx_classify.gpu.jpeg import pixel_check
from onnx_classify.gpu.jpeg.cuda_decoder import open_cuda_decoders
from onnx_classify.gpu.jpeg.kernels import STREAM_BYTES
from onnx_classify.gpu.launching import Queue
from onnx_classify.gpu.resizing import Fitting
from onnx_classify.images.decoders.cpu_decoder import CpuDecoder
from onnx_classify.images.formats.decode import decode
from onnx_classify.images.formats.jpeg import plain_header, read_jpeg_header
from onnx_classify.images.formats.profiles import SRGB

from ...photo_files import icc_profile
from .files import SAMPLINGS, any_kind, encode, mutate, photo, segment, with_pillow

CROP = Recipe(size=(24, 40), resize="short_side", resize_to=(44, 44), filter="bicubic")
PAD = Recipe(size=(70, 50), resize="pad", filter="lanczos", pad_color=(1, 128, 255))
STRETCH = Recipe(size=(33, 31))
REGION = CROP.model_copy(update={"region": (0.31, 0.2, 1, 0.83)})
IMAGENET = Recipe(size=224, resize="short_side", resize_to=256, filter="bicubic")


def open_decoder(cupy, recipe=CROP, budget=64 * MIB, may_reduce=True):
    return open_cuda_decoders(Fitting(cupy, 0, recipe), may_reduce=may_reduce, threads=1, budget=budget)[0]


@pytest.fixture(scope="module")
def decoder_for(cupy):
    return functools.cache(functools.partial(open_decoder, cupy))


@pytest.fixture
def decoder(decoder_for):
    return decoder_for(CROP)


def compare_pictures(decoder, files, recipe=CROP, may_reduce=True):
    """Whether it took each file, having checked that what it took is the CPU's very picture."""
    items = [SimpleNamespace(image=data, header=plain_header(data, 10**8), recipe=None) for data in files]
    on_cpu = CpuDecoder(recipe, Limits(), may_reduce=may_reduce)
    pictures = decoder.decode(items)
    for number, (item, picture) in enumerate(zip(items, pictures, strict=True)):
        if picture is not None:
            expected = on_cpu.decode_one(item)
            assert not isinstance(expected, ImageError), f"file {number}: {expected}"
            assert np.array_equal(picture, expected), f"file {number}: {item.header}"
    return [picture is not None for picture in pictures]


def assert_same_pixels(decoder, data, reduction=1):
    header = read_jpeg_header(data)
    progressive = decoder._progressive.kernels(decoder.batch, decoder._scratch) if header.progressive else None
    pixels = pixel_check.decode_whole(decoder.batch, data, header, reduction, progressive)
    assert pixels is not None, header
    assert np.array_equal(pixels, decode(data, header, reduction)), header


@pytest.mark.parametrize("reduction", [1, 2, 4, 8])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_sampling_and_scale_gives_libjpegs_pixels(decoder, separate_memory, sampling, reduction):
    for turn, size in enumerate([(8, 8), (9, 17), (16, 15), (31, 33), (48, 32), (50, 71), (67, 46), (130, 21)], 1):
        assert_same_pixels(decoder, encode(photo(*size, noise=60), sampling, orientation=turn), reduction)


@pytest.mark.parametrize("restart", [0, 1, 7, 300])
@pytest.mark.parametrize(("sampling", "quality"), [("444", 100), ("420", 97), ("grey", 100)])
def test_a_scan_of_several_segments_is_joined(decoder, separate_memory, sampling, quality, restart):
    data = encode(photo(330, 270, noise=90), sampling, quality, restart=restart, optimize=restart == 7)
    assert len(data) > 2 * STREAM_BYTES
    assert_same_pixels(decoder, data)


def test_segments_that_guess_their_start_wrongly_are_repaired(decoder, separate_memory):
    # Blocks that use all their coefficients have no end code, which is what brings a guess into step.
    assert_same_pixels(decoder, encode(photo(280, 240, noise=255), "444", 100))


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_flat_areas_whose_codes_never_fall_into_step_are_decoded(decoder, separate_memory, sampling, optimize):
    page = np.full((600, 900, 3), 255, np.uint8)
    page[:40, :90] = photo(90, 40)
    assert_same_pixels(decoder, encode(page, sampling, optimize=optimize), 8)


def test_a_file_that_would_hold_up_its_batch_is_left_to_the_cpu(decoder):
    page = encode(np.full((1500, 2000, 3), 255, np.uint8), "444", optimize=True)
    assert decoder._window(read_jpeg_header(page))
    assert compare_pictures(decoder, [page, encode(photo(50, 40))]) == [False, True]


@pytest.mark.parametrize("recipe", [CROP, PAD, STRETCH, REGION], ids=["crop", "pad", "stretch", "region"])
def test_a_batch_gives_the_cpus_pictures(decoder_for, separate_memory, recipe):
    chance = np.random.default_rng(1)
    files = [any_kind(chance, 130) for _ in range(20)]
    sizes = [(1801, 1763), (897, 1003), (450, 590), (399, 180)] * 2
    files += [encode(photo(*size), SAMPLINGS[turn % 5], 60, orientation=turn) for turn, size in enumerate(sizes, 1)]
    assert all(compare_pictures(decoder_for(recipe), files, recipe))


def test_full_decoding_is_heeded(cupy):
    assert compare_pictures(open_decoder(cupy, may_reduce=False), [encode(photo(500, 480))], may_reduce=False) == [True]


def test_xmp_turns_a_photo_and_a_far_colour_profile_leaves_it_to_the_cpu(decoder):
    pixels = photo(90, 60)
    files = [
        with_pillow(pixels, icc_profile=icc_profile(lambda value, gamma=gamma: value**gamma, SRGB))
        for gamma in (2.2, 1)
    ]
    assert compare_pictures(decoder, [*files, with_pillow(pixels, xmp=b'tiff:Orientation="6"')]) == [True, False, True]


def test_metadata_and_further_pictures_are_passed_over(decoder, separate_memory):
    first, second = encode(photo(90, 60), restart=2), encode(photo(70, 80), "444", restart=1)
    files = [
        first + second,
        first + b"a video, or a maker's notes" * 70_000,
        first[:2] + segment(0xE2, second) + first[2:],
        with_pillow(photo(90, 60), icc_profile=bytes(99_000)),
    ]
    assert all(compare_pictures(decoder, files))


def test_damaged_files_are_left_to_the_cpu_and_spare_their_neighbours(decoder, separate_memory):
    whole, restarted = encode(photo(200, 150)), encode(photo(200, 150), restart=10)
    head, scan, rest = whole.partition(b"\xff\xda")
    damaged = [
        whole[:4000] + whole[-2:],
        whole[:-2],
        whole[:-1],
        whole[:-2] + bytes(range(1, 40)) + whole[-2:],
        whole[:3000] + b"\xff\xd0" + whole[3000:],
        restarted.replace(b"\xff\xd1", b"\xff\xd2", 1),
        restarted.replace(b"\xff\xd1", b"", 1),
        restarted.replace(segment(0xDD, b"\0\x0a"), segment(0xDD, b"\0\x0b")),
        head + segment(0xDD, b"\0\1\0") + scan + rest,
        head + segment(0xC4, b"\7\1" + bytes(16)) + scan + rest,
        head + segment(0xDB, b"\x09" + b"\1" * 64) + scan + rest,
        # libjpeg-turbo's sums overflow, differently on each kind of processor.
        head + segment(0xDB, b"\0" + b"\xff" * 64) + scan + rest,
    ]
    assert all(plain_header(data, 10**8) for data in damaged)
    assert compare_pictures(decoder, [data for bad in damaged for data in (bad, whole)]) == [False, True] * len(damaged)


@pytest.mark.parametrize("count", [150, pytest.param(6000, marks=pytest.mark.slow)])
def test_a_mutated_file_gets_the_cpus_picture_or_none(decoder, separate_memory, count):
    chance = np.random.default_rng(count)
    taken = []
    for start in range(0, count, 15):
        whole = any_kind(chance, 100 if start % 150 else 300)
        taken += compare_pictures(decoder, [mutate(whole, chance) for _ in range(15)])
    assert 0.05 < np.mean(taken) < 0.6


def test_what_exceeds_the_memory_waits_its_turn_or_is_left_to_the_cpu(cupy):
    small, large = encode(photo(120, 90)), encode(photo(500, 400, noise=99), "444", 100)
    files = [small] * 25 + [large, small, encode(np.zeros((4000, 4000, 3), np.uint8), optimize=True)]
    assert compare_pictures(open_decoder(cupy, budget=MIB), files) == [True] * 25 + [False, True, False]


def test_a_photo_too_large_for_one_threads_memory_is_decoded_alone_in_that_of_all(cupy):
    decoders = open_cuda_decoders(Fitting(cupy, 0, PAD), may_reduce=False, threads=3, budget=3 * MIB // 2)
    small, large = (encode(photo(*size), quality=50) for size in ((120, 90), (500, 400)))
    work = [[small] * 12, [small, large, small], [large, small] * 2]
    with ThreadPoolExecutor(3) as threads:
        taken = threads.map(lambda decoder, files: compare_pictures(decoder, files, PAD, False), decoders, work)
    assert all(map(all, taken))


def test_a_file_that_would_need_more_memory_than_its_header_asked_for_is_doubted(decoder, separate_memory):
    data = encode(photo(90, 60), "444")
    assert pixel_check.decode_whole(decoder.batch, data, replace(read_jpeg_header(data), subsampling=4), 1) is None


@pytest.mark.parametrize("count", [2, 130], ids=["one batch", "more than one"])
def test_the_models_queue_can_read_pictures_that_were_only_started(cupy, count):
    model_queue = Queue(cupy)
    fitting = Fitting(cupy, 0, CROP, model_queue)
    [decoder] = open_cuda_decoders(fitting, may_reduce=True, threads=1, budget=64 * MIB)
    whole = encode(photo(800, 600, noise=30))
    files = [whole[:-2], whole, *[encode(photo(8, 8), "grey")] * (count - 2)]
    items = [SimpleNamespace(image=data, header=plain_header(data, 10**8), recipe=None) for data in files]
    pictures, doubted = decoder.start(items)
    seen = pinned_array(cupy, pictures[1].shape, np.uint8)
    model_queue.copy(seen.ctypes.data, pictures[1].address, seen.nbytes)
    model_queue.wait()
    assert np.array_equal(seen, CpuDecoder(CROP, Limits(), may_reduce=True).decode_one(items[1]))
    assert (list(doubted()), pictures[0] is None) == (([0], False) if count == 2 else ([], True))
    assert all(compare_pictures(decoder, files[1:3]))


def test_more_files_than_a_batch_holds_are_all_decoded(decoder):
    assert all(compare_pictures(decoder, [encode(photo(8, 8, 99, seed), "grey") for seed in range(130)]))


@pytest.mark.parametrize(("width", "height"), [(7, 60), (2000, 9)])
def test_slivers_are_not_taken(decoder, width, height):
    assert compare_pictures(decoder, [encode(photo(width, height)), encode(photo(50, 40))]) == [False, True]


def test_it_refuses_to_start_if_its_pixels_differ_from_the_cpus(cupy, monkeypatch):
    monkeypatch.setattr(pixel_check, "decode", lambda data, header, scale: decode(data, header, scale) ^ (scale == 4))
    with pytest.raises(ProviderError, match="differ from the CPU's on a test photo \\(4:4:4 at 1/4\\)"):
        open_decoder(cupy)


@pytest.mark.slow
def test_every_shared_jpeg_gets_the_cpus_pixels(decoder_for, shared):
    decoder = decoder_for(IMAGENET, 256 * MIB)
    files = {path: path.read_bytes() for path in sorted(shared.rglob("*")) if path.suffix.lower() in (".jpg", ".jpeg")}
    plain = {path: data for path, data in files.items() if plain_header(data, 10**8) and "bad" not in path.parts}
    taken = dict(zip(files, compare_pictures(decoder, files.values(), IMAGENET), strict=True))
    assert len(plain) > 500
    doubted = [path for path in plain if not taken[path] and decoder._window(read_jpeg_header(plain[path]))]
    assert [path.name for path in doubted] == ["no_end_marker.jpg"]
    for number, path in enumerate(path for path in plain if taken[path]):
        assert_same_pixels(decoder, plain[path], 1 << number % 4)
