"""The GPU's resize against the CPU's. Each test runs on an emulation of CUDA, and on a real GPU where there is one."""

import functools
from types import SimpleNamespace
from typing import get_args

import cv2
import numpy as np
import pytest

from onnx_classify.config.settings import MIB, Limits, ModelSettings
from onnx_classify.core.named_recipes import NAMED_RECIPES
from onnx_classify.core.recipe import Filter, Recipe
from onnx_classify.gpu import frame_uploads
from onnx_classify.gpu.decoding import open_device_decoders
from onnx_classify.gpu.resizing import Fitter, Fitting
from onnx_classify.images.formats.jpeg import read_jpeg_header
from onnx_classify.images.planes import Planes, rgb_matrix
from onnx_classify.preprocess import fit

from .jpeg.files import SAMPLINGS, encode, photo

# How each EXIF orientation stores an upright photo.
STORED = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}
SHAPES = {
    "stretch": {"size": (21, 37)},
    "crop": {"size": (24, 40), "resize": "short_side", "resize_to": 44},
    "pad": {"size": (50, 35), "resize": "pad", "pad_color": (1, 128, 255)},
    "grey": {"size": (28, 36), "resize": "pad", "pad_color": (1, 128, 255), "channels": "gray"},
    "large": {"size": (99, 130), "resize": "pad", "resize_to": (120, 120)},
    "region": {"size": (21, 37), "region": (0.1, 0.35, 0.7, 1)},
}
QUICK = {("cv2_area", "stretch"), ("cv2_area", "large"), ("cv2_linear", "grey"), ("box", "grey"), ("nearest", "region")}


def noise(width, height):
    return np.random.default_rng([width, height]).integers(0, 256, (height, width, 3), np.uint8)


@pytest.fixture(scope="module")
def fit_on_gpu(cupy):
    fitting_for = functools.cache(functools.partial(Fitting, cupy, 0))

    def run(upright, recipe, orientation=1):
        fitting = fitting_for(recipe)
        fitter, stored = Fitter(fitting, 1), np.ascontiguousarray(STORED[orientation](upright))
        height, width, _ = stored.shape
        memory = cupy.cuda.Memory(stored.nbytes + -stored.nbytes % 4)
        fitter.queue.copy(memory.ptr, stored.ctypes.data, stored.nbytes)
        task = fitting.task(width, height, 3 * width, orientation, upright.shape[1::-1])
        return np.asarray(fitter.fit([task], [memory.ptr])[0])

    return run


def assert_alike(picture, expected, recipe, note):
    """OpenCV's builds differ among themselves by 1. Pillow's do not."""
    difference = np.abs(np.asarray(picture).astype(int) - expected)
    assert difference.max() <= recipe.filter.startswith("cv2_"), note
    assert difference.mean() < 0.1, note


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        pytest.param(name, shape, marks=[] if (name, shape) in QUICK else pytest.mark.slow)
        for name in get_args(Filter)
        for shape in SHAPES
        if name == "cv2_area" or shape not in ("large", "region") or (name, shape) in QUICK
    ],
)
def test_every_filter_gives_the_cpus_picture_in_every_orientation(fit_on_gpu, name, shape):
    recipe = Recipe(filter=name, **SHAPES[shape])
    height, width = recipe.resize_to or recipe.size
    whole_factors = [(width * across, height * down) for across, down in [(1, 1), (2, 2), (3, 2), (1, 4), (6, 6)]]
    one_side_grows = [(width * 3, height - 5), (width - 7, height * 2 + 1), (width, height // 2)]
    any_size = np.random.default_rng(0).integers(9, 280, (12, 2)).tolist()
    sizes = [(1, 1), (2, 3), (width + 1, height + 1), (width * 3 // 2, height * 5 // 2)]
    for number, size in enumerate(sizes + whole_factors + one_side_grows + any_size):
        pixels, orientation = noise(*size), number % 8 + 1
        picture = fit_on_gpu(pixels, recipe, orientation)
        assert_alike(picture, fit(pixels, recipe), recipe, (size, orientation))
        assert recipe.channels != "gray" or (picture == picture[..., :1]).all()


@pytest.mark.slow
@pytest.mark.parametrize(("size", "side"), [((4032, 3024), 224), ((8000, 6000), 32), ((8064, 6048), 32)])
def test_no_reduction_is_too_steep_for_the_basic_recipe(fit_on_gpu, size, side):
    recipe, pixels = Recipe(size=side, **NAMED_RECIPES["basic"]), cv2.resize(noise(900, 700), size)
    expected = cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA)
    assert_alike(fit_on_gpu(pixels, recipe), expected, recipe, size)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("cv2_area", "stretch"),
        *(pytest.param(name, "crop", marks=pytest.mark.slow) for name in get_args(Filter)),
        pytest.param("cv2_area", "grey", marks=pytest.mark.slow),
        pytest.param("cv2_area", "region", marks=pytest.mark.slow),
    ],
)
def test_an_exact_recipes_jpegs_are_decoded_in_full_on_the_gpu(cupy, separate_memory, name, shape):
    recipe = Recipe(filter=name, exact=True, **SHAPES[shape])
    decoders = open_device_decoders(cupy, 0, recipe, ModelSettings(), Limits(), budget=16 * MIB, cpu_threads=1)
    assert decoders.problem is None
    sizes = [(401, 323), (17, 60), (200, 390), (39, 18), (88, 176), (30, 90), (300, 50), (45, 47)]
    files = [encode(photo(*size, 40), SAMPLINGS[turn % 5], orientation=turn) for turn, size in enumerate(sizes, 1)]
    items = [SimpleNamespace(image=data, header=read_jpeg_header(data), recipe=None) for data in files]
    for decoder in (decoders.accelerators[0], decoders.cpu[0]):
        for item, picture in zip(items, decoder.decode(items), strict=True):
            pixels = cv2.imdecode(np.frombuffer(item.image, np.uint8), cv2.IMREAD_COLOR_RGB)
            assert picture.address
            assert_alike(picture, fit(pixels, recipe), recipe, item.header)


def test_a_video_frames_planes_give_the_cpus_picture(cupy, monkeypatch):
    monkeypatch.setattr(frame_uploads, "_LARGEST_SLOT_BYTES", 20_000)  # The frames then need several turns.
    recipe = Recipe(filter="cv2_area", **SHAPES["stretch"])
    [decoder] = open_device_decoders(
        cupy, 0, recipe, ModelSettings(decoder="cpu"), Limits(), budget=16 * MIB, cpu_threads=1
    ).cpu
    sizes = [(37, 21), (2, 1), (301, 40), (64, 48), (21, 37), (33, 90), (90, 33), (48, 64)]
    frames = [noise(50, 40)]
    for turn, (width, height) in enumerate(sizes, 1):
        luma, *chroma = np.moveaxis(noise(width, height), 2, 0)
        planes = [np.pad(each, ((0, 0), (0, turn % 3))) for each in (luma, *(each[::2, ::2] for each in chroma))]
        frames.append(Planes(planes, width, height, rgb_matrix(1 + turn % 2, turn > 4), turn))
    pictures = decoder.decode([SimpleNamespace(image=frame, header=None, recipe=None) for frame in frames])
    for frame, picture in zip(frames, pictures, strict=True):
        assert picture.address
        assert_alike(picture, fit(np.asarray(frame), recipe), recipe, frame.shape)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "times"), [("bicubic", 23), ("lanczos", 25), ("bilinear", 47)])
def test_pillows_filters_are_right_at_their_steepest_reduction(fit_on_gpu, name, times):
    recipe, pixels = Recipe(size=(21, 37), filter=name), noise(37 * times, 21 * times)
    assert_alike(fit_on_gpu(pixels, recipe), fit(pixels, recipe), recipe, name)
