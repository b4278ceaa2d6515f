"""Photos are stored in other colour spaces by the standards' formulas, and must come back as they were."""

import io
import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from onnx_classify.config.settings import Limits
from onnx_classify.errors import ImageError
from onnx_classify.images.formats.decode import read_header
from onnx_classify.images.formats.heif import primary_code_points
from onnx_classify.images.formats.pillow import from_pillow, further_frames
from onnx_classify.images.formats.profiles import space_of_profile

from ...photo_files import cat, icc_profile, insert, mean_error, overwrite, png_chunk, read, read_opened, save

CAT = np.asarray(cat((72, 48)))
SRGB = [(0.43607, 0.22249, 0.01392), (0.38515, 0.71687, 0.09708), (0.14307, 0.06061, 0.71410)]
P3 = [(0.51512, 0.24120, -0.00105), (0.29198, 0.69225, 0.04189), (0.15710, 0.06657, 0.78407)]
ADOBE = [(0.60974, 0.31111, 0.01947), (0.20528, 0.62567, 0.06087), (0.14919, 0.06322, 0.74457)]
PROPHOTO = [(0.79767, 0.28804, 0), (0.13519, 0.71188, 0), (0.03134, 0.00009, 0.82491)]
BT2020 = [(0.67348, 0.27904, -0.00194), (0.16566, 0.67534, 0.02998), (0.12505, 0.04561, 0.79684)]
STEPS = np.linspace(0, 1, 4096)


def from_srgb(values):
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def light_in(primaries):
    return (from_srgb(CAT / 255) @ SRGB @ np.linalg.inv(primaries)).clip(0)


def to_pq(light):
    powered = light ** (2610 / 16384)
    return ((3424 + 2413 * 32 * powered) / (4096 + 2392 * 32 * powered)) ** (2523 / 32)


def to_hlg(scene):
    return np.where(
        scene <= 1 / 12, np.sqrt(3 * scene), 0.178833 * np.log((12 * scene - 0.284669).clip(1e-9)) + 0.559911
    )


def undoing(encode):
    return lambda values: np.interp(values, encode(STEPS**4), STEPS**4)


DISPLAYED = light_in(BT2020) * 0.203
SCENE = DISPLAYED * (DISPLAYED @ [0.2627, 0.678, 0.0593]).clip(1e-9)[..., None] ** (-1 / 6)
PQ, HLG = to_pq(DISPLAYED / 10), to_hlg(SCENE)
LINEAR = icc_profile(lambda values: values, SRGB)
FAR = {
    "linear": (light_in(SRGB), LINEAR),
    "linear ProPhoto": (light_in(PROPHOTO), icc_profile(lambda values: values, PROPHOTO)),
    "ProPhoto": (light_in(PROPHOTO) ** (1 / 1.8), icc_profile(lambda values: values**1.8, PROPHOTO)),
    "PQ": (PQ, icc_profile(undoing(to_pq), BT2020)),
    "HLG": (HLG, icc_profile(undoing(to_hlg), BT2020)),
    "PQ by its tag": (PQ, icc_profile(from_srgb, BT2020, extra={b"cicp": b"cicp\0\0\0\0\x09\x10\0\1"})),
}
NEAR = {
    "sRGB": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
    "Display P3": icc_profile(from_srgb, P3),
    "Adobe RGB": icc_profile(lambda values: values**2.2, ADOBE),
    "grey": icc_profile(lambda values: values**2.2),
    "damaged": LINEAR[:200],
}
BEST = {"quality": 100, "lossless": True}


def as_image(values):
    return Image.fromarray(np.rint(values * 255).astype(np.uint8))


def deep_png(values, chunk):
    return insert(cv2.imencode(".png", np.rint(values[..., ::-1] * 65535).astype(np.uint16))[1].tobytes(), 33, chunk)


def with_code_points(data, transfer):
    return overwrite(data, data.index(b"nclx") + 4, struct.pack(">HH", 9, transfer))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
@pytest.mark.parametrize("space", FAR)
def test_a_profile_far_from_srgb_is_converted(space, format):
    values, profile = FAR[space]
    subsampling = {"JPEG": {"subsampling": 0}, "AVIF": {"subsampling": "4:4:4"}}.get(format, {})
    data = save(as_image(values), format, icc_profile=profile, **({} if format == "TIFF" else BEST), **subsampling)
    assert mean_error(np.asarray(as_image(values)), CAT) > 10
    assert mean_error(read(data), CAT) < 3
    assert np.array_equal(read_opened(data), read(data))
    assert not read_header(data, Limits()).plain_jpeg


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("space", NEAR)
def test_a_profile_near_srgb_changes_nothing_and_keeps_the_gpu(space, format):
    data = save(Image.fromarray(CAT), format, icc_profile=NEAR[space])
    assert np.array_equal(read(data), read(save(Image.fromarray(CAT), format)))
    assert read_header(data, Limits()).plain_jpeg == (format == "JPEG")


@pytest.mark.parametrize(
    ("values", "chunk"),
    [
        (light_in(SRGB), png_chunk(b"iCCP", b"linear\0\0" + zlib.compress(LINEAR))),
        (PQ, png_chunk(b"cICP", b"\x09\x10\0\1")),
        (HLG, png_chunk(b"cICP", b"\x09\x12\0\1")),
    ],
    ids=["linear", "PQ", "HLG"],
)
def test_all_16_bits_are_converted_so_that_shadows_survive(values, chunk):
    assert np.abs(read(deep_png(values, chunk)).astype(int) - CAT).max() <= 1
    assert np.abs(read_opened(deep_png(values, chunk)).astype(int) - CAT).max() <= 1


@pytest.mark.parametrize(("values", "transfer"), [(PQ, 16), (HLG, 18)], ids=["PQ", "HLG"])
def test_hdr_is_known_by_its_code_points_in_avif_and_heic(values, transfer):
    avif = with_code_points(save(as_image(values), "AVIF", quality=100, subsampling="4:4:4"), transfer)
    assert mean_error(read(avif), CAT) < 3
    assert np.array_equal(read_opened(avif), read(avif))
    points = {
        "color_primaries": 9,
        "transfer_characteristics": transfer,
        "matrix_coefficients": 9,
        "full_range_flag": 1,
    }
    pillow_heif.from_pillow(as_image(values)).save(heic := io.BytesIO(), quality=-1, chroma=444, **points)
    assert mean_error(read(heic.getvalue()), CAT) < 3


def test_an_hdr_avif_that_pillow_has_loaded_is_converted(tmp_path):
    (path := tmp_path / "hdr.avif").write_bytes(with_code_points(save(as_image(PQ), "AVIF", quality=100), 16))
    with Image.open(path) as image:
        image.load()
        assert np.array_equal(from_pillow(image, 10**8, None), read(path.read_bytes()))


def test_an_avif_from_memory_keeps_its_colour_space_or_is_refused():
    data = with_code_points(save(as_image(PQ), "AVIF", quality=100), 16)
    image = Image.open(io.BytesIO(data))
    for again in (lambda: image, lambda: image, image.copy):
        assert np.array_equal(from_pillow(again(), 10**8, None), read(data))
    (loaded := Image.open(io.BytesIO(data))).load()
    with pytest.raises(ImageError, match="pass its path or its bytes"):
        from_pillow(loaded, 10**8, None)


def test_every_frame_of_an_hdr_animation_is_converted():
    data = save(as_image(PQ), "AVIF", quality=100, subsampling="4:4:4", save_all=True, append_images=[as_image(PQ)] * 2)
    frames = further_frames(with_code_points(data, 16), 10**8)
    assert [mean_error(from_pillow(frame, 10**8, None), CAT) < 3 for frame in frames] == [True, True]


def test_highlights_stay_apart_and_leave_the_rest_alone():
    nits = np.repeat([[[0.0], [43.8], [203], [400], [1000]]], 3, axis=2)
    greys = read(deep_png(to_pq(nits / 10_000), png_chunk(b"cICP", b"\x09\x10\0\1")))[0, :, 1].tolist()
    assert greys[:2] == [0, 128]
    assert 235 < greys[2] < greys[3] < greys[4] == 255


@pytest.mark.parametrize("gamma", [1, 1.3])
def test_a_grey_profile_is_converted(gamma):
    grey, profile = CAT[..., 1:2], icc_profile(lambda values: values**gamma)
    stored = from_srgb(grey[..., 0] / 255) ** (1 / gamma)
    for image in (as_image(stored), Image.fromarray(np.rint(stored * 65535).astype(np.uint16))):
        assert mean_error(read(save(image, "PNG", icc_profile=profile)), np.repeat(grey, 3, axis=2)) < 1


def test_transparency_is_laid_on_white_after_the_conversion():
    image = Image.fromarray(np.uint8([[[147, 32, 8, 255], [0, 0, 0, 128], [0, 0, 0, 0]]]))
    expected = [[[200, 100, 50], [127] * 3, [255] * 3]]
    assert mean_error(read(save(image, "PNG", icc_profile=LINEAR)), expected) < 0.5


def test_a_jpegs_profile_may_come_in_pieces_and_its_scale_be_reduced():
    profile = icc_profile(lambda values: values, SRGB, extra={b"note": bytes(100_000)})
    data = save(as_image(light_in(SRGB)), "JPEG", icc_profile=profile, quality=100, subsampling=0)
    assert mean_error(read(data, 2), Image.fromarray(CAT).reduce(2)) < 2


AVIF = save(Image.fromarray(CAT), "AVIF")


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 300), st.binary(min_size=1, max_size=3)), min_size=1, max_size=3))
def test_no_edit_of_a_profile_or_of_an_avifs_boxes_raises(edits):
    profile, avif = LINEAR, AVIF
    for at, new in edits:
        profile, avif = overwrite(profile, at, new), overwrite(avif, at, new)
    space, points = space_of_profile(profile), primary_code_points(avif)
    assert space is None or read(save(Image.fromarray(CAT[:8, :8]), "JPEG", icc_profile=profile)).shape == (8, 8, 3)
    assert points is None or len(points) == 2
