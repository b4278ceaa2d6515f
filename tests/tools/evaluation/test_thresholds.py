import json
import re

import numpy as np
import pytest
from scipy.stats import binomtest

from onnx_classify.errors import ConfigError
from onnx_classify.tools.evaluation.statistics import sign_test

from ...heads.surfaces import classify
from ...support import as_flags
from ...video_files import painted, write_video
from .labelled import write_linear_model, write_photos

# The redder a photo, the higher the score of `bad`, which passes a half at 125.
REDS = {"good": [10, 40, 70, 110], "bad": [90, 140, 200, 250]}


def wilson(hits, cases):
    return pytest.approx(list(binomtest(hits, cases).proportion_ci(method="wilson")))


def write_clip(path, red, seconds):
    write_video(path, [np.full((32, 32, 3), (red, 125, 0), np.uint8)] * seconds, rate=1)


@pytest.fixture
def measure(tmp_path, capfd):
    photos = write_photos(tmp_path / "set", {f"{name}/{red}.jpg": (red, 125, 0) for name in REDS for red in REDS[name]})
    model = write_linear_model(tmp_path / "new.onnx", [[0, 8, 0], [8, 0, 0], [0, 0, 0]])
    (tmp_path / "labels.txt").write_text("good\nbad\nneither\n")

    def measure(*options):
        assert classify("eval", photos, "-m", model, "--labels", tmp_path / "labels.txt", *options) == 0
        printed = capfd.readouterr().out
        return json.loads(printed) if "--json" in options else printed

    return measure


def test_min_score_tells_how_many_are_answered_and_right(measure):
    fields = measure("--min-score", 0.8, "--json")
    assert (fields["top1"], fields["min_score"]["answered"], fields["min_score"]["accuracy"]) == (7 / 8, 5, 1)
    assert [each["source"].endswith("bad/90.jpg") for each in fields["mistakes"]] == [True]
    assert "answered         0 of 8" in measure("--min-score", 1)


def test_recall_gives_the_threshold_and_its_cost(measure):
    every, most = (measure("--recall", target, "--json")["recall"] for target in ("bad=0.99", "Bad = 75%"))
    assert (every["recall"], every["false_alarms"], every["enough_images"], every["images_needed"]) == (
        1,
        1,
        False,
        299,
    )
    assert (most["recall"], most["false_alarms"]) == (0.75, 0)
    assert 0.14 < every["threshold"] < 0.25 < 0.38 < most["threshold"] < 0.62
    assert "Too few photos to know" in measure("--recall", "bad=0.99")
    with pytest.raises(ConfigError, match="no photo has that label"):
        measure("--recall", "neither=0.9")
    with pytest.raises(ConfigError, match="name one of 'bad', 'good'"):
        measure("--recall", "scratch=0.9")


def test_against_lists_the_changed_answers(measure, tmp_path):
    old = write_linear_model(tmp_path / "old.onnx", [[0, 0, 0], [8, 0, 0], [0, 0, 0]])
    against = measure("--against", old, "--json")["against"]
    assert (against["top1"], against["fixed"], against["broken"], against["p_value"]) == (0.5, 3, 0, 0.25)
    assert {(each["before"], each["after"]) for each in against["changed"]} == {("good", "bad")}
    assert "cannot tell the two apart" in measure("--against", old)


def test_the_paired_test_is_the_exact_binomial_one():
    for wins, losses in np.random.default_rng(0).integers(1, 900, (20, 2)).tolist():
        assert sign_test(wins, losses) == pytest.approx(binomtest(wins, wins + losses).pvalue)
    assert sign_test(0, 0) == 1


def test_a_top_5_that_cannot_be_missed_gets_no_interval(measure):
    assert "top-5 accuracy     100%, always, with five classes or fewer\n" in measure()


def test_the_frames_of_a_clip_count_as_one_case(measure, tmp_path):
    for name, red in (("good", 10), ("bad", 250)):
        write_clip(tmp_path / "set" / name / "clip.mp4", red, 30)
    old = write_linear_model(tmp_path / "old.onnx", [[0, 0, 0], [8, 0, 0], [0, 0, 0]])
    options = "--min-score", 0.8, "--recall", "bad=0.9", "--against", old
    coverage, recall, against = map(measure(*options, "--json").get, ("min_score", "recall", "against"))

    assert (coverage["right"], coverage["accuracy_interval"]) == (65, wilson(2, 2))
    assert (recall["images"], recall["images_needed"], recall["enough_images"]) == (34, 29, False)
    assert (recall["false_alarms"], recall["false_alarm_rate_interval"]) == (0, wilson(0, 1))
    assert recall["recall_interval"][0] < 0.5
    assert (against["fixed"], against["p_value"]) == (33, pytest.approx(binomtest(4, 4).pvalue))
    printed = measure(*options)
    assert "and these are worth 1, since" in printed and "cannot tell the two apart" in printed


def test_a_long_clip_does_not_borrow_the_certainty_of_the_photos_that_it_outweighs(measure, tmp_path):
    write_photos(tmp_path / "set", {f"bad/missed{number}.jpg": (20, 125, 0) for number in range(30)})
    write_clip(tmp_path / "set/bad/clip.mp4", 250, 350)
    fields = measure("--recall", "bad=0.9", "--json", "--report", report := tmp_path / "report.html")
    # Nearly every photo of the class is missed, so both figures rest on the one clip.
    assert min(fields["top1"], fields["recall"]["recall"]) > 0.9
    assert max(fields["top1_interval"][0], fields["recall"]["recall_interval"][0]) < 0.3
    assert not fields["recall"]["enough_images"]
    [lowest] = re.findall(r"<title>382 photos, .*?interval ([\d.]+)%", report.read_text())
    assert float(lowest) < 30


def test_the_paired_test_shows_its_own_counts_when_a_clip_outnumbers_them(measure, tmp_path):
    write_photos(tmp_path / "set", {f"bad/more{number}.jpg": (250, 125, 0) for number in range(7)})
    write_clip(tmp_path / "set/good/clip.mp4", 250, 40)
    old = write_linear_model(tmp_path / "old.onnx", [[0, 0, 0], [8, 0, 0], [0, 0, 0]])
    against = measure("--against", old, "--json")["against"]
    assert [against.get(name) for name in ("fixed", "broken", "wins", "losses")] == [10, 40, 10, 1]
    assert against["p_value"] == pytest.approx(binomtest(10, 11).pvalue)
    assert "this model is better, counting each clip as one (10 fixed, 1 broken)" in measure("--against", old)


def test_a_clip_with_several_labels_is_one_case_whichever_of_them_come_first(colour_model, tmp_path, capfd):
    write_video(tmp_path / "clip.mp4", painted("rg", 3), rate=1)
    (table := tmp_path / "tags.csv").write_text("path,label\nclip.mp4,red\nclip.mp4,green\n")
    always_blue = write_linear_model(tmp_path / "old.onnx", [[0, 0, 1]] * 3)
    assert classify("eval", table, *as_flags(colour_model), "--against", always_blue, "--min-score", 0, "--json") == 0
    fields = json.loads(capfd.readouterr().out)
    assert (fields["against"]["fixed"], fields["against"]["wins"]) == (6, 1)
    assert fields["top1_interval"] == fields["min_score"]["accuracy_interval"] == wilson(1, 1)
