"""Saves a picture for each photo, for `--save-input` and `--heat-map`."""

import os
from pathlib import Path

from PIL import Image

from ...core.cache import file_identity
from ...core.safe_writing import explain_os_error
from ...engine.items import Answer
from ...sources.names import archive_of
from ...sources.object_store import SCHEMES
from ...sources.own_pictures import own_name
from ..job_options import JobOptions


def save_pictures(options: JobOptions, source: str, frame: int | None, answer: Answer) -> None:
    """Save the pictures, and take them out of the answer."""
    if folder := options.save_input:
        picture, answer.picture = answer.picture, None
        path = os.path.join(folder, _name_for(source, frame, picture.tobytes(), "png"))
        with explain_os_error(f"--save-input cannot write {path}"):
            os.makedirs(folder, exist_ok=True)
            Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture).save(path, compress_level=1)
    if folder := options.heat_map:
        jpeg = answer.values["heat_map"].pop("jpeg")
        path = os.path.join(folder, _name_for(source, frame, jpeg, "jpg"))
        with explain_os_error(f"--heat-map cannot write {path}"):
            os.makedirs(folder, exist_ok=True)
            Path(path).write_bytes(jpeg)


def _name_for(source: str, frame: int | None, content: bytes, suffix: str) -> str:
    """Return a name that only this photo gets, from any folder and however its path is spelt."""
    name = ("stdin" if source == "-" else os.path.basename(source)) + (f"-{frame}" if frame else "")
    if source.startswith(SCHEMES):
        return own_name(name, ascii((source, frame or 0)).encode(), suffix)
    # One path can stand for different photos, as that of a memory card does, so the file's size and time count too.
    if file := source != "-" and (source if os.path.isfile(source) else archive_of(source)):
        return own_name(name, ascii((file_identity(Path(file)), source[len(file) :], frame or 0)).encode(), suffix)
    return own_name(name, content, suffix)
