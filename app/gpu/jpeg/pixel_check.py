"""Holds the kernels' pixels to the CPU's, from which an untested GPU, compiler or libjpeg could make them differ."""

import cv2
import numpy as np
import simplejpeg

from ...core.check_photo_paths import CHECK_PHOTOS
from ...errors import ProviderError
from ...images.formats.decode import decode
from ...images.formats.header import Header
from ...images.formats.jpeg import read_jpeg_header
from ...preprocess import Pixels
from .batch import JpegBatch
from .kernels import ProgressiveKernels
from .window import plan_window, reduced_size, whole_runs


def check_against_cpu(batch: JpegBatch, progressive: ProgressiveKernels | None = None) -> None:
    photo = simplejpeg.decode_jpeg(CHECK_PHOTOS[0].read_bytes(), "BGR")[:155, :203]
    options = [cv2.IMWRITE_JPEG_QUALITY, 98, cv2.IMWRITE_JPEG_PROGRESSIVE, int(bool(progressive))]
    for sampling in ("444", "422", "440", "420"):
        factors = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")]
        data = cv2.imencode(".jpg", photo, options + factors)[1].tobytes()
        header = read_jpeg_header(data)
        for reduction in (1, 2, 4, 8):
            pixels = decode_whole(batch, data, header, reduction, progressive)
            if pixels is None or not np.array_equal(pixels, decode(data, header, reduction)):
                raise ProviderError(
                    f"its pixels differ from the CPU's on a test photo ({':'.join(sampling)} at 1/{reduction}); "
                    "please report this, with the output of `classify doctor`"
                )


def decode_whole(
    batch: JpegBatch, data: bytes, header: Header, reduction: int, progressive: ProgressiveKernels | None = None
) -> Pixels | None:
    """Return the pixels that `formats.decode` gives, or None if the file is doubted or too large."""
    width, height = reduced_size(header, reduction)
    windows = [plan_window(header, reduction, 0, 0, whole_runs(width), height)]
    if not batch.room_for([data], windows, batch.scratch):
        return None
    batch.decode([data], windows, batch.scratch, progressive)
    pixels = batch.fetch_first_pixels()
    return None if any(batch.doubts(1)) else pixels[:, :width]
