"""Has release 6f03178 write the files in written_by_6f03178/, which are kept as it left them.

git worktree add ../release 6f03178
python -m tests.compatibility.write_files ../release
"""

import functools
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ..jobs.collection import SUFFIXES, make_photos
from ..support import write_colour_model

STORED = Path(__file__).with_name("written_by_6f03178")
LABELS = ["=red", 'green, "leafy"', "bleu pâle"]
RECIPE = """
size = 32
resize = "short_side"
resize_to = 36
filter = "bicubic"
mean = [0.5, 0.4, 0.3]
std = 2
"""
JOB = ["photos", "--config", "job.toml"]
JOB_CONFIG = """version = 1
model = "colours"
providers = ["cpu"]
top_k = 2
logits = true

[limits]
max_pixels = 1_000_000
"""


def make_inputs(folder):
    """The photos of the job, among them a damaged one and some with awkward names."""
    make_photos(folder / "photos", 24)
    (folder / "photos" / "00000.jpg").rename(folder / "photos" / "00000 café, 1.jpg")
    (folder / "photos" / "00001.jpg").write_text("not a photo")


def main(release):
    def classify(*arguments, **options):
        env = {**os.environ, "PYTHONPATH": str(release), "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.run([sys.executable, "-m", "app", *arguments], cwd=folder, env=env, **options).returncode

    def run_out_of_room(*arguments, room):
        limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
        assert classify(*JOB, *arguments, preexec_fn=limit, capture_output=True) == 2

    # A run records its folder, so this one has a name that says nothing of the machine.
    folder = Path(tempfile.gettempdir(), "onnx-classify-6f03178")
    folder.mkdir()
    make_inputs(folder)
    write_colour_model(folder / "source.onnx")
    (folder / "source.txt").write_text("\n".join(LABELS), "utf-8")
    (folder / "source.toml").write_text(RECIPE)
    (folder / "job.toml").write_text(JOB_CONFIG)
    own_files = ["--labels", "source.txt", "--recipe", "source.toml", "--providers", "cpu"]
    assert classify("pull", "source.onnx", *own_files, "--output", "colours") == 0
    first_half = [f"photos/{name}" for name in sorted(os.listdir(folder / "photos"))[:12]]
    for suffix in SUFFIXES:
        assert classify(*JOB, "-o", f"whole.{suffix}") == 1
        run_out_of_room("-o", f"begun.{suffix}", room=1200)
        assert classify(*first_half, *JOB[1:], "-o", f"half.{suffix}") == 1
        run_out_of_room("-o", f"half.{suffix}", "--resume", room=2600 if suffix == "csv" else 4400)

    shutil.rmtree(STORED, ignore_errors=True)
    shutil.copytree(folder, STORED, ignore=shutil.ignore_patterns("photos", "source.*", "*.onnx"))
    shutil.copytree(release / "configs", STORED / "configs")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
