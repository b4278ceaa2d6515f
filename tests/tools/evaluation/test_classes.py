import unicodedata

import pytest

from onnx_classify.errors import ConfigError
from onnx_classify.tools.evaluation.classes import match_classes

LABELS = ["tench, Tinca tinca", "crane", "Crème brûlée", "crane", "maillot", "maillot, tank suit", "great white shark"]
IDS = [f"n0000000{index}" for index in range(len(LABELS))]


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("tench, Tinca tinca", 0),
        ("tench", 0),
        ("tinca_tinca", 0),
        ("Great-White_shark", 6),
        (unicodedata.normalize("NFD", "crème brûlée"), 2),
        ("maillot", 4),
        ("3", 3),
        ("003", 3),
        ("3.0", 3),
        ("n00000003", 3),
        ("n00000003-crane", 3),
    ],
)
def test_a_name_finds_its_class(name, index):
    assert match_classes([name], len(LABELS), LABELS, IDS) == ({name: index}, {})


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("crane", "matches classes 1 (crane) and 3 (crane)"),
        ("Maillot", "matches classes 4 (maillot) and 5"),
        ("tenhc", "did you mean 'tench'"),
        ("shark", "matches none"),
        ("7", "past the model's last index, 6"),
        ("n99999999", "matches none"),
    ],
)
def test_a_doubtful_name_is_reported_and_not_guessed(name, reason):
    indices, unmatched = match_classes([name], len(LABELS), LABELS, IDS)
    assert not indices
    assert reason in unmatched[name]


def test_numbers_are_labels_when_all_of_them_are():
    assert match_classes(["1", "2", "10"], 3, ["1", "10", "2"], None).indices == {"1": 0, "10": 1, "2": 2}


def test_a_number_that_is_an_index_and_another_class_s_label_is_reported():
    indices, unmatched = match_classes(["0", "1"], 3, ["1", "2", "3"], None)
    assert indices == {"0": 0}
    assert "both an index and a label" in unmatched["1"]


def test_classes_numbered_from_one_are_refused_and_not_shifted():
    with pytest.raises(ConfigError, match="numbered 1 to 3"):
        match_classes(["1", "2", "3"], 3, None, None)


def test_a_word_needs_labels():
    assert "--labels" in match_classes(["cat"], 3, None, None).unmatched["cat"]
