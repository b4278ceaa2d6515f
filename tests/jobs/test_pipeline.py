"""A job as a program runs it, with no command line."""

import contextlib
import subprocess
import sys

import pytest

from onnx_classify.config.settings_loader import load_settings
from onnx_classify.engine.items import to_result
from onnx_classify.errors import ImageError
from onnx_classify.jobs.executor import LocalExecutor
from onnx_classify.jobs.job_options import JobObserver, JobOptions
from onnx_classify.jobs.pipeline import Job

from .collection import make_photos, read_answers


@pytest.fixture
def settings(colour_model):
    return load_settings(**colour_model, recipe="basic", providers=["cpu"])


class Results(list):
    def encoder(self, spec):
        def encode(entries):
            self.extend(to_result(source, spec, outcome, frame) for source, frame, outcome in entries)
            return b""

        return encode

    def write(self, rows):
        pass


class Recorder(JobObserver):
    failure_limit = 2

    def __init__(self):
        self.heard = []

    @contextlib.contextmanager
    def progress(self, total, stage):
        done = []
        yield done.append
        self.heard.append((stage, total, done[-1]))

    def failed(self, source, frame, error):
        self.heard.append((source, error.code))

    def classified(self, tally):
        self.heard.append(tally.rows)


def test_an_encoder_gets_every_outcome_in_order_and_nothing_is_printed(settings, tmp_path, capfd):
    photos, results = make_photos(tmp_path / "photos", 4), Results()
    options = JobOptions(exclude=["*3.jpg"], sort_into=str(tmp_path / "sorted"), gallery=str(tmp_path / "page.html"))
    tally = Job(settings, options).run([str(tmp_path / "photos"), "missing.jpg"], results.encoder, results.write)
    assert [(result.source, result.predictions[0].label) for result in results[:-1]] == photos[:3]
    assert (results[-1].source, results[-1].error.code) == ("missing.jpg", "unreadable")
    assert (tally.providers, tally.failures, tally.passed_over) == ({"cpu": 3}, {"unreadable": 1}, {"excluded": 1})
    assert (tmp_path / "sorted/blue/00002.jpg").is_file() and "00002.jpg" in (tmp_path / "page.html").read_text()
    assert capfd.readouterr() == ("", "")


def test_an_observer_hears_each_stage_and_the_first_failures(settings, tmp_path):
    make_photos(tmp_path, 2)
    observer, results = Recorder(), Results()
    Job(settings, JobOptions(), observer).run(
        [str(tmp_path), "a.jpg", "b.jpg", "c.jpg"], results.encoder, results.write
    )
    failures = [("a.jpg", "unreadable"), ("b.jpg", "unreadable")]
    assert observer.heard == [("Looking for photos", None, 5), *failures, ("Classifying", 5, 5), 5]


def test_images_get_no_row_once_no_provider_is_left(settings, tmp_path, monkeypatch):
    photos, output, run = make_photos(tmp_path / "photos", 4), tmp_path / "results.csv", LocalExecutor.run

    def losing_the_provider(self, *given):  # The CPU cannot be made to fail for real.
        for number, (source, outcome) in enumerate(run(self, *given)):
            yield source, outcome if number < 2 else ImageError("unavailable", "no provider is left")

    def write():
        return Job(settings, JobOptions(resume=True)).write([str(tmp_path / "photos")], str(output))

    with monkeypatch.context() as patch, pytest.raises(ImageError, match="no provider is left"):
        patch.setattr(LocalExecutor, "run", losing_the_provider)
        write()
    assert read_answers(output) == photos[:2]
    tally = write()
    assert (tally.any_failed, tally.earlier_rows, tally.rows, read_answers(output)) == (False, 2, 2, photos)


def test_the_pipeline_imports_no_library_of_the_command_line():
    code = "import sys, onnx_classify.jobs.pipeline; print({'click', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_job_that_was_begun_on_the_hardware_decoder_can_be_resumed(settings, tmp_path):
    photos, output = make_photos(tmp_path / "photos", 2), tmp_path / "results.csv"
    Job(settings, JobOptions()).write([photos[0][0]], str(output))
    record = tmp_path / "results.csv.resume.json"
    record.write_text(record.read_text().replace('"decoder": "auto"', '"decoder": "hardware"'))
    assert "hardware" in record.read_text()
    Job(settings, JobOptions(resume=True)).write([str(tmp_path / "photos")], str(output))
    assert read_answers(output) == photos
