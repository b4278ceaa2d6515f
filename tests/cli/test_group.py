import subprocess
import sys

import pytest

from app.cli.group import COMMANDS

from ..jobs.collection import make_photos
from ..support import as_flags, run_classify

# So that this holds whether or not the command exists yet.
_WITH_BENCH = """
from app.cli import group, main
group.COMMANDS.setdefault("bench", "")
main.main()
"""


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_its_own_help(name):
    assert run_classify(name, "-h").stdout.startswith(f"Usage: classify {name} [OPTIONS]")


def test_the_main_help_loads_no_other_command_and_no_settings():
    done = run_classify("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith("Usage: classify [OPTIONS] PATH...")
    assert imported & {"click", "pydantic", "numpy", "asyncio"} == {"click"}


@pytest.mark.parametrize("paths", [["./eval"], ["--", "eval"], ["--", "-k"]])
def test_a_folder_named_like_a_command_or_an_option_can_be_given(tmp_path, colour_model, paths):
    make_photos(tmp_path / paths[-1], 1)
    before = paths if "--" not in paths else []
    done = run_classify(*before, *as_flags(colour_model), *paths[len(before) :], cwd=tmp_path)
    assert (done.returncode, done.stdout.split()[0]) == (0, f"{paths[-1]}/00000.jpg")


def test_a_folder_named_like_a_newer_command_is_still_classified(tmp_path, colour_model):
    make_photos(tmp_path / "bench", 1)
    command = [sys.executable, "-c", _WITH_BENCH, "bench", *as_flags(colour_model)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout.split()[0]) == (0, "bench/00000.jpg")
    assert "for the bench command, run this from another folder" in done.stderr
