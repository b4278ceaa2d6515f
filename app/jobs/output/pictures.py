"""`--save-input` and `--heat-map`: a picture for each photo."""

import hashlib
import os
from pathlib import Path

from PIL import Image

from ...core.files import explain_os_error
from ...preprocess import Pixels


def save_picture(folder: str, source: str, picture: Pixels) -> None:
    path = _path_for(folder, source, "png")
    with explain_os_error(f"--save-input cannot write {path}"):
        os.makedirs(folder, exist_ok=True)
        Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture).save(path, compress_level=1)


def save_heat_map(folder: str, source: str, jpeg: bytes) -> None:
    path = _path_for(folder, source, "jpg")
    with explain_os_error(f"--heat-map cannot write {path}"):
        os.makedirs(folder, exist_ok=True)
        Path(path).write_bytes(jpeg)


def _path_for(folder: str, source: str, suffix: str) -> str:
    """The name holds a hash of the path, so that it cannot be a photo's own or that of its namesake elsewhere."""
    name = "stdin" if source == "-" else os.path.basename(source)[:48]
    return os.path.join(folder, f"{name}-{hashlib.sha256(os.fsencode(source)).hexdigest()[:12]}.{suffix}")
