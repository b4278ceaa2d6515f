import subprocess
import sys

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from onnx_classify.core.recipe import Recipe, plan_geometry, seen_fractions
from onnx_classify.preprocess import fit, to_tensor

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=200)
PILLOW_FILTERS = ["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
filters = st.sampled_from(PILLOW_FILTERS)
sides = st.integers(1, 300)
targets = st.integers(1, 48)


def noise(width, height):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def resized(pixels, size, name):
    return Image.fromarray(pixels).resize(size, Image.Resampling[name.upper()])


@SEEDED
@given(sides, sides, targets, targets, filters)
def test_stretching_equals_pillow(width, height, new_width, new_height, name):
    pixels, recipe = noise(width, height), Recipe(size=(new_height, new_width), filter=name)
    assert np.array_equal(fit(pixels, recipe), resized(pixels, (new_width, new_height), name))


@SEEDED
@given(sides, sides, targets, st.integers(0, 9), filters, st.sampled_from(["floor", "half_even"]))
def test_short_side_and_centre_crop_equal_pillow(width, height, crop, margin, name, rounding):
    pixels, short = noise(width, height), crop + margin
    long = int(short * max(width, height) / min(width, height))
    image = resized(pixels, (short, long) if width <= height else (long, short), name)
    left, top = ((side - crop) // 2 if rounding == "floor" else round((side - crop) / 2) for side in image.size)
    recipe = Recipe(size=crop, resize="short_side", resize_to=short, filter=name, crop_rounding=rounding)
    assert np.array_equal(fit(pixels, recipe), image.crop((left, top, left + crop, top + crop)))


@SEEDED
@given(sides, sides, targets, filters)
def test_padding_to_a_square_equals_pillow(width, height, side, name):
    pixels = noise(width, height)
    short = max(1, int(side * min(width, height) / max(width, height)))
    image = resized(pixels, (short, side) if width <= height else (side, short), name)
    across, down = side - image.width, side - image.height
    expected = ImageOps.expand(image, (across // 2, down // 2, across - across // 2, down - down // 2), (9, 8, 7))
    assert np.array_equal(fit(pixels, Recipe(size=side, resize="pad", filter=name, pad_color=(9, 8, 7))), expected)


@SEEDED
@given(
    st.tuples(st.integers(1, 10**6), st.integers(1, 10**6)),
    st.tuples(sides, sides),
    st.sampled_from(["short_side", "pad"]),
    st.sampled_from(["floor", "half_even"]),
)
def test_a_short_side_resize_covers_the_input_and_a_padded_one_fits_inside(image_size, size, resize, rounding):
    geometry = plan_geometry(Recipe(size=size, resize=resize, resize_rounding=rounding), *image_size)
    excess = (geometry.height - size[0], geometry.width - size[1])
    assert (min if resize == "short_side" else max)(excess) == 0
    assert abs(2 * geometry.top - excess[0]) <= 1
    assert abs(2 * geometry.left - excess[1]) <= 1


@SEEDED
@given(sides, sides, targets, targets)
def test_the_basic_recipe_is_opencvs_tensor_bit_for_bit(width, height, new_width, new_height):
    pixels, recipe = noise(width, height), Recipe(size=(new_height, new_width), filter="cv2_area")
    bgr = cv2.resize(pixels[..., ::-1].copy(), (new_width, new_height), interpolation=cv2.INTER_AREA)
    expected = cv2.dnn.blobFromImage(bgr, 1 / 255, swapRB=True)
    tensor = to_tensor([fit(pixels, recipe)], recipe, "float32")
    assert (tensor.shape, tensor.tobytes()) == (expected.shape, expected.tobytes())


@settings(SEEDED, max_examples=100)
@given(
    st.tuples(st.integers(200, 900), st.integers(200, 900)),
    st.integers(1, 400),
    st.integers(0, 40),
    st.sampled_from(["bilinear", "bicubic"]),
    st.sampled_from(["stretch", "short_side"]),
    st.sampled_from([255, 1]),
)
def test_a_photo_resized_by_matrices_equals_pillow(size, side, margin, name, resize, highest):
    # Black and white overshoot both ends, and put many sums exactly between two values.
    pixels = ((noise(*size) & highest) * (255 // highest))[..., ::-1]
    recipe = Recipe(size=side, resize=resize, resize_to=side + margin, filter=name)
    width, height, left, top = plan_geometry(recipe, *size)
    expected = resized(pixels, (width, height), name).crop((left, top, left + side, top + side))
    assert np.array_equal(fit(pixels, recipe), expected)


@pytest.mark.parametrize("size", [(2311, 1801), (1301, 3200), (50, 6000)])
@pytest.mark.parametrize("name", PILLOW_FILTERS)
def test_a_large_or_tall_photo_still_equals_pillow(name, size):
    pixels = noise(*size)
    assert np.array_equal(fit(pixels, Recipe(size=(224, 200), filter=name)), resized(pixels, (200, 224), name))


@pytest.mark.parametrize("size", [(1000, 8), (8, 1000)])
@pytest.mark.parametrize("name", ["bilinear", "bicubic", "lanczos"])
def test_a_sliver_gives_the_picture_that_resizing_it_whole_would(size, name):
    pixels, recipe = noise(*size), Recipe(size=224, resize="short_side", resize_to=256, filter=name)
    width, height, left, top = plan_geometry(recipe, *size)
    expected = resized(pixels, (width, height), name).crop((left, top, left + 224, top + 224))
    assert np.abs(fit(pixels, recipe).astype(int) - expected).max() <= 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_stays_bounded_for_slivers_and_huge_images():
    script = """
import numpy as np
from onnx_classify.preprocess import fit
from onnx_classify.core.recipe import Recipe
def peak():
    return int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]) // 1024
pixels = np.full(6000 * 6000 * 3, 200, np.uint8)
before = peak()
for height, width in [(8, 4000), (4000, 8), (1, 30_000_000), (30_000_000, 1), (60_000, 500), (6000, 6000)]:
    for resize in ("stretch", "short_side", "pad"):
        for name in ("bicubic", "cv2_area"):
            image = pixels[: height * width * 3].reshape(height, width, 3)
            assert fit(image, Recipe(size=224, resize=resize, filter=name, pad_color=200)).min() == 200
print(peak() - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 100


def test_a_reduced_decode_is_cropped_where_the_full_one_would_be():
    recipe = Recipe(size=32, resize="short_side")
    full = plan_geometry(recipe, 803, 401)
    assert full != plan_geometry(recipe, 101, 51)
    expected = resized(noise(101, 51), full[:2], "bilinear").crop((full.left, 0, full.left + 32, 32))
    assert np.array_equal(fit(noise(101, 51), recipe, (803, 401)), expected)


def test_one_channel_is_pillows_grey_resized():
    pixels, recipe = noise(60, 50), Recipe(size=(20, 30), channels="gray", scale=1, layout="nhwc")
    expected = np.asarray(Image.fromarray(pixels).convert("L").resize((30, 20), Image.Resampling.BILINEAR))
    assert np.array_equal(to_tensor([fit(pixels, recipe)], recipe, "uint8"), expected[None, ..., None])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_mean_and_std_follow_the_channel_order(dtype, layout):
    pictures = [noise(5, 4), 255 - noise(5, 4)]
    recipe = Recipe(size=(4, 5), channels="bgr", mean=(0.1, 0.2, 0.3), std=(0.5, 1, 2), layout=layout)
    expected = (np.stack(pictures)[..., ::-1] / 255 - recipe.mean) / recipe.std
    tensor = to_tensor(pictures, recipe, dtype)
    assert (tensor.dtype, tensor.flags.c_contiguous) == (dtype, True)
    np.testing.assert_allclose(tensor if layout == "nhwc" else tensor.transpose(0, 2, 3, 1), expected, atol=1e-3)


def test_a_uint8_input_gets_the_bytes_themselves():
    recipe = Recipe(size=(40, 50), scale=1, layout="nhwc")
    assert np.array_equal(to_tensor([noise(50, 40)], recipe, "uint8")[0], noise(50, 40))


@pytest.mark.parametrize("resize", ["stretch", "short_side", "pad"])
@pytest.mark.parametrize("name", ["bicubic", "cv2_area"])
def test_a_region_is_treated_as_the_whole_photo(resize, name):
    pixels, keys = noise(200, 100), {"size": (20, 24), "resize": resize, "filter": name}
    expected = fit(pixels[10:90, 50:200].copy(), Recipe(**keys))
    np.testing.assert_array_equal(fit(pixels, Recipe(region="0.25, 0.1, 1, 0.9", **keys)), expected)


def test_a_region_smaller_than_a_pixel_is_one_pixel():
    pixels = noise(3, 3)
    assert (fit(pixels, Recipe(size=4, region=(0.99, 0.99, 1, 1))) == pixels[2, 2]).all()


@pytest.mark.parametrize(
    ("resize", "expected"),
    [("stretch", (0.5, 0, 1, 0.25)), ("pad", (0.5, 0, 1, 0.25)), ("short_side", (0.625, 0, 0.875, 0.25))],
)
def test_what_the_model_sees_is_given_in_fractions_of_the_whole_photo(resize, expected):
    assert seen_fractions(Recipe(size=20, resize=resize, region=(0.5, 0, 1, 0.25)), 400, 400) == expected


@pytest.mark.parametrize("region", ["0,0,640,480", "0.5,0,0.5,1", "0,0,1", "a,b,c,d", "0,0,nan,1", (-0.1, 0, 1, 1), 1])
def test_a_bad_region_is_refused_with_an_example(region):
    with pytest.raises(ValueError, match=r"such as 0\.5,0,1,1"):
        Recipe(size=8, region=region)


def test_the_whole_photo_is_no_region():
    assert Recipe(size=8, region=[0, 0, 1, 1]) == Recipe(size=8)
    assert "region" not in Recipe(size=8).to_table()
