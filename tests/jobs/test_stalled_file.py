"""A job that waits for one file, here a pipe that nobody writes to yet."""

import json
import os
import resource
import subprocess
from pathlib import Path

import pytest

from ..support import CLASSIFY, RED, as_flags, solid_image
from .collection import make_photos, read_answers, running, wait_for_rows

pytestmark = pytest.mark.timeout(60)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("photos"), 1201)  # no whole number of batches


def test_every_earlier_row_reaches_the_disk(tmp_path, colour_model, photos):
    os.mkfifo(pipe := tmp_path / "pipe.jpg")
    output = tmp_path / "results.jsonl"
    with running(Path(photos[0][0]).parent, pipe, photos[1][0], *as_flags(colour_model), "-o", output) as job:
        wait_for_rows(output, job, len(photos))
        pipe.write_bytes(solid_image(RED))
        assert f"Classified {len(photos) + 2:,} images" in job.communicate()[1]
    assert read_answers(output) == [*photos, (str(pipe), "red"), photos[1]]


def test_every_earlier_row_reaches_standard_output(colour_model, photos):
    command = [*CLASSIFY, Path(photos[0][0]).parent, "-", "--json", *as_flags(colour_model)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        try:
            assert [json.loads(job.stdout.readline())["source"] for _ in photos] == [path for path, _ in photos]
            assert json.loads(job.communicate(solid_image(RED))[0])["source"] == "-"
        finally:
            job.kill()


def test_a_disk_that_fills_during_the_wait_is_reported(tmp_path, colour_model, photos):
    os.mkfifo(pipe := tmp_path / "pipe.jpg")
    output = tmp_path / "results.jsonl"
    with running(*[photos[0][0]] * 40, pipe, *as_flags(colour_model), "-o", output) as job:
        resource.prlimit(job.pid, resource.RLIMIT_FSIZE, (4000, 4000))
        with pipe.open("wb") as writer:
            with pytest.raises(subprocess.TimeoutExpired):
                job.wait(1)
            writer.write(solid_image(RED))
        assert f"cannot write {output}: File too large" in job.communicate()[1]
    assert job.returncode == 2
