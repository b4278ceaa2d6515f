"""The files and folders that commands write. They are checked before the work, not after it."""

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.files import explain_os_error, replacing
from ..core.text import valid_text
from ..errors import ConfigError

if TYPE_CHECKING:
    from ..core.spec import ModelSpec


def check_file(path: Path, source: Path, overwrite: bool) -> None:
    if os.path.exists(path) and os.path.exists(source) and path.samefile(source):
        raise ConfigError(f"{path} holds the labels; write to another file")
    if os.path.lexists(path) and not overwrite:
        raise ConfigError(f"{path} exists; choose another name, or pass --overwrite")
    if os.path.exists(path) and not path.is_file():
        raise ConfigError(f"{path} is not a regular file; give the name of a file to write")
    with explain_os_error(f"cannot write {path}"):
        tempfile.TemporaryFile(dir=path.parent).close()


def write_text(path: Path, text: str) -> None:
    """Whole or not at all, so that a full disk spares the file that was there."""
    with explain_os_error(f"cannot write {path}"), replacing(path.resolve()) as file:
        file.write(valid_text(text).encode())


def check_folder(output: Path, overwrite: bool) -> None:
    existing = next(folder for folder in (output, *output.absolute().parents) if os.path.exists(folder))
    if not (existing.is_dir() and os.access(existing, os.R_OK | os.W_OK | os.X_OK)):
        raise ConfigError(f"cannot write {output}: {existing} is not a folder that you can write to")
    if existing == output and not overwrite and any(output.iterdir()):
        raise ConfigError(f"{output} is not empty; choose another folder, or pass --overwrite")


def keep_original(spec: "ModelSpec", model: str, output: Path) -> None:
    homes = (spec.path.parent, Path(model).expanduser())
    if output.exists() and any(os.path.isdir(home) and output.samefile(home) for home in homes):
        raise ConfigError(f"{output} holds the original model; write the new one to another folder")
