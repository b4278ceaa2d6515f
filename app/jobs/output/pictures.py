"""`--save-input`: the picture that the model saw, as a PNG."""

import hashlib
import os

from PIL import Image

from ...core.files import explain_os_error
from ...preprocess import Pixels


def save_picture(folder: str, source: str, picture: Pixels) -> None:
    """The name holds a hash of the path, so that it cannot be a photo's own or that of its namesake elsewhere."""
    name = "stdin" if source == "-" else os.path.basename(source)[:48]
    path = os.path.join(folder, f"{name}-{hashlib.sha256(os.fsencode(source)).hexdigest()[:12]}.png")
    with explain_os_error(f"--save-input cannot write {path}"):
        os.makedirs(folder, exist_ok=True)
        Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture).save(path, compress_level=1)
