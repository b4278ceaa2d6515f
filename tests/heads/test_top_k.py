import numpy as np
import pytest

from onnx_classify.heads.top_k import rank, to_scores


@pytest.mark.parametrize("top_k", [1, 5, 40, 100, 500])
def test_the_highest_score_comes_first_and_a_tie_goes_to_the_lower_index(top_k):
    scores = np.random.default_rng(0).integers(0, 9, (7, 100)).astype(float)
    indices, best, _ = rank("none", scores, top_k)
    expected = [sorted(range(100), key=lambda index: (-row[index], index))[:top_k] for row in scores]
    assert indices == expected
    assert best == [row[order].tolist() for row, order in zip(scores, expected, strict=True)]


@pytest.mark.parametrize("faults", [1, 50, 100])
def test_a_row_that_is_not_finite_spares_the_others_when_many_classes_are_wanted(faults):
    outputs = np.random.default_rng(0).normal(size=(3, 100))
    outputs[1, :faults] = np.nan
    indices, _, finite = rank("none", outputs, 40)
    assert (indices[::2], finite) == (np.argsort(-outputs[::2])[:, :40].tolist(), [True, False, True])


def test_extreme_outputs_do_not_overflow():
    outputs = np.array([[60000, -60000, 0]], np.float16)
    assert to_scores(outputs, "softmax").tolist() == [[1, 0, 0]]
    assert to_scores(outputs, "sigmoid").tolist() == [[1, 0, 0.5]]
    assert to_scores(outputs, "none").tolist() == outputs.tolist() == [[60000, -60000, 0]]
