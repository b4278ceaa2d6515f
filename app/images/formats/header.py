"""A header holds what an image file says about itself, before any pixel is decoded."""

import re
import struct

from msgspec import Struct

from ...errors import ImageError

RAW = "RAW"
TENSOR = "tensor"
"""An image that a client has preprocessed has this format. Its bytes are its part of the model's input."""

_ORIENTATION_TAG = 0x0112
_LONG = 4
# Pillow looks for just this, so a path and the image that Pillow opens from it are turned alike.
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([1-8])')
# Decoding and resizing keep tables for each row and column, which a count of pixels does not bound.
_MAX_SIDE = 1_000_000


class Header(Struct, frozen=True, array_like=True, gc=False):
    format: str
    width: int
    height: int
    orientation: int = 1
    """This EXIF turn, 1 to 8, makes `width` x `height` upright. It is 1 where the format's library turns the image."""
    plain_jpeg: bool = False
    """The file is a JPEG of a kind that the GPU reads just as the CPU does."""
    scratch_bytes: int = 0
    """The format's library holds this much while decoding, beside the result and whatever the scale."""
    element_type: str = ""
    """A tensor's values have this type, as NumPy names it."""
    subsampling: int = 1
    """In a plain JPEG, this many pixels share each sample of colour: 1, 2 or 4."""
    far_from_srgb: bool = False
    """A JPEG's colour profile calls for a conversion, which only the CPU makes."""
    progressive: bool = False

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)


def check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise ImageError(
            "too_large",
            f"the image has {width * height:,} pixels ({width} x {height}), over the limit of {max_pixels:,}; "
            "scale it down, or raise limits.max_pixels",
        )
    if width > _MAX_SIDE or height > _MAX_SIDE:
        raise ImageError("too_large", f"the image is {width} x {height}; scale it to at most {_MAX_SIDE:,} a side")
    if width < 1 or height < 1:
        raise damaged("image", f"its size is {width} x {height}")


def too_many_bytes(max_bytes: int) -> ImageError:
    message = f"the file is over the limit of {max_bytes:,} bytes; save it smaller, or raise limits.max_bytes"
    return ImageError("too_large", message)


def damaged(format: str, cause: str) -> ImageError:
    return ImageError("corrupt_image", f"the {format} is damaged or cut short ({cause}); get a whole copy of it")


def orientation_in(exif: bytes, xmp: bytes) -> int:
    """Return EXIF's orientation, or else XMP's. As in viewers, metadata that is missing or unreadable means upright."""
    return _exif_orientation(exif) or (int(found[1]) if (found := _XMP_ORIENTATION.search(xmp)) else 1)


def _exif_orientation(exif: bytes) -> int | None:
    start = 6 if exif.startswith(b"Exif") else 0
    order = "<" if exif.startswith(b"II", start) else ">"
    try:
        directory = start + struct.unpack_from(order + "I", exif, start + 4)[0]
        end = directory + 2 + 12 * struct.unpack_from(order + "H", exif, directory)[0]
        for entry in range(directory + 2, end, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, entry)
            if tag == _ORIENTATION_TAG:
                value: int = struct.unpack_from(order + ("I" if kind == _LONG else "H"), exif, entry + 8)[0]
                return value if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return None
