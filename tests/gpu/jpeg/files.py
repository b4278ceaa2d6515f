"""JPEGs of every kind that the kernels take, and damaged copies of them."""

import functools
import io
import struct

import cv2
import numpy as np
from PIL import Image

from ...support import SAMPLE

SAMPLINGS = ("grey", "444", "422", "440", "420")


@functools.cache
def _sample():
    return cv2.imread(str(SAMPLE))


def photo(width, height, noise=6, seed=0):
    """With detail in every pixel and every colour, so that a misplaced sample shows."""
    grain = np.random.default_rng(seed).integers(-noise, noise + 1, (height, width, 3))
    return np.clip(cv2.resize(_sample(), (width, height)) + grain, 0, 255).astype(np.uint8)


def encode(pixels, sampling="420", quality=90, *, restart=0, optimize=False, orientation=1, progressive=False):
    options = {cv2.IMWRITE_JPEG_QUALITY: quality, cv2.IMWRITE_JPEG_RST_INTERVAL: restart}
    options |= {cv2.IMWRITE_JPEG_OPTIMIZE: optimize, cv2.IMWRITE_JPEG_PROGRESSIVE: progressive}
    if sampling == "grey":
        pixels = pixels[..., 1]
    else:
        options[cv2.IMWRITE_JPEG_SAMPLING_FACTOR] = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")
    data = cv2.imencode(".jpg", pixels, [int(number) for pair in options.items() for number in pair])[1].tobytes()
    if orientation == 1:
        return data
    tags = Image.Exif()
    tags[0x0112] = orientation
    return data[:2] + segment(0xE1, tags.tobytes()) + data[2:]


def with_pillow(pixels, format="JPEG", **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format, **options)
    return buffer.getvalue()


def segment(marker, payload):
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def any_kind(chance, longest_side, progressive=False):
    width, height = chance.integers(8, longest_side, 2).tolist()
    return encode(
        photo(width, height, int(chance.choice([0, 6, 40, 255])), chance.integers(1000)),
        chance.choice(SAMPLINGS),
        chance.choice([3, 50, 90, 100]),
        restart=0 if progressive else chance.choice([0, 0, 1, 3, 40]),
        progressive=progressive,
        optimize=chance.random() < 0.5,
        orientation=int(chance.integers(1, 9)),
    )


def mutate(data, chance):
    """One or two faults, as often in the header as in the scan."""
    for _ in range(chance.choice([1, 1, 1, 2])):
        scan = min(max(data.find(b"\xff\xda"), 3) + 14, len(data) - 3)
        header, coded, last = (2, scan), (scan, len(data) - 2), (len(data) - 8, len(data) - 2)
        at = int(chance.integers(*chance.choice([header, header, coded, coded, last])))
        length = min(int(chance.choice([1, 1, 2, 9, 300])), len(data) - 2 - at)
        marker = bytes([0xFF, chance.choice([0, 0xFF, 0xD9, 0xDA, 0xC4, *range(0xD0, 0xD8)])])
        new, replaced = [
            (bytes([data[at] ^ 1 << chance.integers(8)]), 1),
            (bytes([data[at] ^ 1 << chance.integers(8)]), 1),
            (chance.bytes(length), length),
            (bytes(length), length),
            (b"\xff\0" * length, 0),
            (chance.bytes(length), 0),
            (data[at : at + length], 0),
            (marker, 0),
            (b"", length),
            (b"", len(data) - 2 - at if at >= scan else 1),
        ][chance.integers(10)]
        data = data[:at] + new + data[at + replaced :]
    return data
