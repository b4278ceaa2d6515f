"""`--save-input`: the picture that the model saw, as a PNG."""

import hashlib
import os
from typing import Any

from PIL import Image

from ...errors import ConfigError


def save_picture(folder: str, source: str, picture: Any) -> None:
    """The name holds a hash of the path, so that it cannot be a photo's own or that of its namesake elsewhere."""
    name = "stdin" if source == "-" else os.path.basename(source)[:48]
    path = os.path.join(folder, f"{name}-{hashlib.sha256(os.fsencode(source)).hexdigest()[:12]}.png")
    try:
        os.makedirs(folder, exist_ok=True)
        Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture).save(path, compress_level=1)
    except FileExistsError:
        raise ConfigError(f"--save-input needs a folder, but {folder} is a file") from None
    except OSError as error:
        raise ConfigError(f"cannot save the model's input as {path}: {error.strerror or error}") from None
