import struct

import cv2
import numpy as np
import pytest
from PIL import Image

from onnx_classify.config.settings import Limits
from onnx_classify.images.formats.decode import choose_reduction, read_header
from onnx_classify.images.formats.header import Header

from ...photo_files import END, cat, exif, insert, jpeg_segment, mean_error, noise, overwrite, read, refusal, save

SOF, DHT, SOS, DQT = b"\xff\xc0", b"\xff\xc4", b"\xff\xda", b"\xff\xdb"
PHOTO = cat((451, 300))
BASELINE = save(PHOTO, "JPEG", quality=90)
PROGRESSIVE = save(PHOTO, "JPEG", quality=90, progressive=True)
RESTARTS = save(PHOTO, "JPEG", quality=90, restart_marker_rows=1)
KINDS = {"baseline": BASELINE, "progressive": PROGRESSIVE, "restarts": RESTARTS}


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases.keys())


each_kind = pytest.mark.parametrize("data", KINDS.values(), ids=KINDS.keys())


def sampled(factors):
    return cv2.imencode(".jpg", np.asarray(PHOTO), [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factors])[1].tobytes()


def opencv(data, flags=cv2.IMREAD_COLOR):
    return cv2.imdecode(np.frombuffer(data, np.uint8), flags)[..., ::-1]


def take_out(data, marker):
    """The file without the header's segments of one kind, and their payloads."""
    payloads = b""
    while 0 <= (at := data.find(marker)) < data.index(SOS):
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        data, payloads = data[:at] + data[end:], payloads + data[at + 4 : end]
    return data, payloads


def with_tables_joined(data):
    for marker in (DQT, DHT):
        data, payloads = take_out(data, marker)
        data = insert(data, 2, jpeg_segment(marker[1], payloads))
    return data


def with_rgb_ids(data):
    data = take_out(data, b"\xff\xe0")[0]
    for index, letter in enumerate((b"R", b"G", b"B")):
        data = overwrite(data, data.index(SOF) + 10 + 3 * index, letter)
        data = overwrite(data, data.index(SOS) + 5 + 2 * index, letter)
    return data


PLAIN = {
    "progressive": PROGRESSIVE,
    "trailing bytes": BASELINE + b"trailer",
    "420": BASELINE,
    "444": sampled(0x111111),
    "422": sampled(0x211111),
    "440": sampled(0x121111),
    "grey": save(PHOTO.convert("L"), "JPEG"),
    "restarts": RESTARTS,
    "optimised": save(PHOTO, "JPEG", optimize=True),
    "turned": save(PHOTO, "JPEG", exif=exif(6)),
    "joined tables": with_tables_joined(BASELINE),
    "thumbnail": insert(BASELINE, 2, jpeg_segment(0xE1, exif(1) + save(cat((16, 16)), "JPEG", progressive=True))),
}
NOT_PLAIN = {
    "411": sampled(0x411111),
    "Adobe RGB": save(PHOTO, "JPEG", keep_rgb=True),
    "Adobe RGB with numbered ids": insert(
        take_out(sampled(0x111111), b"\xff\xe0")[0], 2, jpeg_segment(0xEE, b"Adobe\0\x64\0\0\0\0\0")
    ),
    "RGB ids": with_rgb_ids(sampled(0x111111)),
    "webcam frame without Huffman tables": take_out(BASELINE, DHT)[0],
    "extended": BASELINE.replace(SOF, b"\xff\xc1", 1),
    "16-bit tables": insert(BASELINE, BASELINE.index(SOF), jpeg_segment(0xDB, b"\x11" + b"\0\7" * 64)),
}


@each(PLAIN | NOT_PLAIN)
def test_pixels_equal_opencvs_bit_for_bit(case):
    assert np.array_equal(read(case), opencv(case))


@pytest.mark.parametrize("size", [(1, 1), (2, 1), (3, 3), (7, 9), (17, 2), (4000, 8)])
def test_tiny_and_thin_jpegs_are_decoded_at_full_scale(size):
    data = save(cat(size), "JPEG")
    assert np.array_equal(read(data), opencv(data))


@each(PLAIN)
def test_ordinary_jpegs_are_plain(case):
    assert read_header(case, Limits()).plain_jpeg


@each(
    NOT_PLAIN
    | {
        "CMYK": save(PHOTO.convert("CMYK"), "JPEG"),
        "progressive CMYK": save(PHOTO.convert("CMYK"), "JPEG", progressive=True),
        "a long progressive file": PROGRESSIVE + bytes(1 << 20),
        "no quantisation tables": take_out(BASELINE, DQT)[0],
        "stray bytes": insert(BASELINE, BASELINE.index(SOF), b"junk"),
        "too little data for its size": overwrite(BASELINE, BASELINE.index(SOF) + 5, struct.pack(">HH", 9000, 9000)),
    }
)
def test_anything_doubtful_is_kept_from_the_gpu(case):
    assert not read_header(case, Limits()).plain_jpeg


@each_kind
@each(
    {
        "no end marker": lambda data: data[:-2],
        "half an end marker": lambda data: data[:-1],
        "zeros for an end marker": lambda data: data[:-2] + bytes(500),
        "trailing bytes": lambda data: data + noise(5000) + END + SOS,
        "bytes before a table": lambda data: insert(data, data.index(DQT), b"\0junk\xff\0"),
        "bytes before the scan": lambda data: insert(data, data.index(SOS), noise(300)),
        "fill bytes": lambda data: insert(data, data.index(SOS), b"\xff" * 3),
        "a few bytes before the end": lambda data: data[:-2] + noise(12) + END,
        "padding before the end": lambda data: data[:-2] + bytes(4000) + END,
        "private data before the end": lambda data: data[:-2] + noise(1000) + END,
        "unknown JFIF version": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\7", 1),
        "broken colour profile": lambda data: insert(data, 2, jpeg_segment(0xE2, b"ICC_PROFILE\0\5\1")),
        "broken EXIF": lambda data: insert(data, 2, jpeg_segment(0xE1, b"Exif\0\0MM\0*\xff\xff\xff\xf0")),
    }
)
def test_harmless_oddities_change_no_pixel_and_print_nothing(data, case, capfd):
    assert np.array_equal(read(case(data)), read(data))
    assert np.array_equal(read(case(data), reduction=4), read(data, reduction=4))
    assert capfd.readouterr() == ("", "")


def test_zeroed_scan_parameters_as_some_phones_write_them_are_read():
    assert np.array_equal(read(overwrite(BASELINE, BASELINE.index(SOS) + 11, bytes(3))), read(BASELINE))


@pytest.mark.parametrize("stray", [noise(12), bytes(600)], ids=["few", "padding"])
def test_bytes_before_a_restart_marker_are_harmless_but_hide_no_cut(stray):
    data = insert(RESTARTS, RESTARTS.index(b"\xff\xd2", RESTARTS.index(SOS)), stray)
    assert np.array_equal(read(data), read(RESTARTS))
    assert refusal(data[: len(data) // 2] + END).code == "corrupt_image"


@each_kind
@each(
    {
        "cut": lambda data, at: data[:at],
        "cut and closed": lambda data, at: data[:at] + END,
        "cut and filled with zeros": lambda data, at: data[:at].ljust(4 * len(data), b"\0"),
        "cut behind a harmless warning": lambda data, at: insert(data[:at], data.index(DQT), b"junk") + END,
        "a piece lost": lambda data, at: data[:at] + data[at + 700 :],
        "a piece repeated": lambda data, at: data[:at] + data[at - 700 :],
        "a piece overwritten": lambda data, at: overwrite(data, at, noise(700)),
    }
)
@pytest.mark.parametrize("reduction", [1, 8])
def test_damage_is_refused_and_prints_nothing(data, case, reduction, capfd):
    assert refusal(case(data, len(data) // 2), reduction=reduction).code == "corrupt_image"
    assert capfd.readouterr() == ("", "")


@each_kind
def test_a_cut_anywhere_is_refused(data):
    for at in [*range(3, 700, 7), *range(700, len(data) - 4, 997)]:
        assert refusal(data[:at]).code == "corrupt_image", at


def test_a_progressive_jpeg_cut_between_scans_is_refused():
    scans = [at for at in range(len(PROGRESSIVE)) if PROGRESSIVE.startswith(SOS, at)]
    assert "scans are missing" in refusal(PROGRESSIVE[: scans[-1]]).message
    assert "scans are missing" in refusal(PROGRESSIVE[: scans[2]] + END).message


def test_endless_scans_and_segments_are_refused():
    last_scan = PROGRESSIVE[PROGRESSIVE.rindex(SOS) : -2]
    assert "100 scans" in refusal(PROGRESSIVE[:-2] + last_scan * 100 + END).message
    assert "10,000 segments" in refusal(insert(BASELINE, 2, jpeg_segment(0xFE, b"") * 10_000)).message


def test_unusual_sampling_is_read_and_still_checked_for_a_cut():
    # Three luma blocks to a group: the data of a 4:4:4 file would not fit, so build the flat picture by hand.
    flat = save(Image.new("RGB", (96, 64), (128, 128, 128)), "JPEG", subsampling=0)
    head = overwrite(flat, flat.index(SOF) + 11, b"\x31")[: flat.index(SOS) + 14]
    bits = ("001010" * 3 + "0000" * 2) * 4 * 8
    data = head + int(bits, 2).to_bytes(len(bits) // 8) + END
    assert np.array_equal(read(data), np.full((64, 96, 3), 128))
    assert refusal(data[:-40] + END).code == "corrupt_image"


@each({"12-bit": overwrite(BASELINE, BASELINE.index(SOF) + 4, b"\x0c"), "lossless": BASELINE.replace(SOF, b"\xff\xc3")})
def test_specialist_jpegs_are_named_as_unsupported(case):
    assert refusal(case).code == "unsupported_format"


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("value", "expected"), [(6, 6), (0, 1), (9, 1)])
def test_orientation_is_read_in_either_byte_order(order, value, expected):
    tiff = (b"II" if order == "<" else b"MM") + struct.pack(order + "HIHHHIHHI", 42, 8, 1, 0x0112, 3, 1, value, 0, 0)
    xmp = jpeg_segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0")
    data = insert(BASELINE, 2, xmp + jpeg_segment(0xE1, b"Exif\0\0" + tiff))
    assert read_header(data, Limits()).orientation == expected


@each_kind
@pytest.mark.parametrize("reduction", [2, 4, 8])
def test_reduced_decoding_equals_opencvs(data, reduction):
    assert np.array_equal(read(data, reduction), opencv(data, getattr(cv2, f"IMREAD_REDUCED_COLOR_{reduction}")))


def test_reduced_decoding_is_upright():
    assert mean_error(read(PLAIN["turned"], 2), PHOTO.reduce(2).rotate(-90, expand=True)) < 4


@pytest.mark.parametrize(
    ("header", "target", "expected"),
    [
        (Header("JPEG", 4000, 3000), (341, 256), 2),
        (Header("JPEG", 8960, 8960), (224, 224), 8),
        (Header("JPEG", 8959, 8960), (224, 224), 4),
        (Header("JPEG", 2240, 2240), (224, 224), 2),
        (Header("JPEG", 4000, 2239), (224, 224), 1),
        (Header("JPEG", 100, 100), (224, 224), 1),
        (Header("JPEG", 4000, 1000, orientation=6), (50, 200), 4),
        (Header("TIFF", 4000, 3000), (224, 224), 1),
    ],
)
def test_reduction_keeps_five_times_the_target_and_is_for_jpeg_only(header, target, expected):
    assert choose_reduction(header, target) == expected
