from datetime import datetime, timedelta

import numpy as np
import pytest

from onnx_classify.tools.training.copies import group_copies
from onnx_classify.tools.training.provenance import Provenance, find_shoots
from onnx_classify.tools.training.regression import NEVER_HELD_OUT, assign_folds, fit_head
from onnx_classify.tools.training.unknown_threshold import expected_share_kept, find_boundary, unit


def clouds(seed, count, spread, classes=8, width=48):
    centres = np.random.default_rng(0).normal(size=(classes, width))
    truths = np.arange(count) % classes
    return (centres[truths] + np.random.default_rng(seed).normal(0, spread, (count, width))).astype(np.float32), truths


@pytest.mark.parametrize("seed", range(40))
def test_copies_share_a_fold_and_every_class_is_left_something_to_learn_from(seed):
    chance = np.random.default_rng(seed)
    truths, groups = (np.unique(chance.integers(0, most, 14), return_inverse=True)[1] for most in (5, 12))
    folds = assign_folds(truths, groups)
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    for fold in set(folds) - {NEVER_HELD_OUT}:
        assert set(truths[folds != fold]) == set(truths)


def test_the_held_out_accuracy_and_the_confidence_hold_for_new_photos():
    (vectors, truths), (new, new_truths) = clouds(1, 1200, 3), clouds(2, 4000, 3)
    head = fit_head(vectors, truths, assign_folds(truths, np.arange(1200)))
    powers = np.exp(new @ head.matrix.T + head.bias)
    accuracy = np.mean(powers.argmax(axis=1) == new_truths)
    assert 0.6 < accuracy < 0.9
    assert np.mean(head.held_out.argmax(axis=1) == truths) == pytest.approx(accuracy, abs=0.05)
    assert np.mean(powers.max(axis=1) / powers.sum(axis=1)) == pytest.approx(accuracy, abs=0.05)


def test_about_95_percent_of_new_known_photos_pass_even_if_each_learnt_one_was_copied():
    (vectors, truths), (new, _) = clouds(1, 160, 0.7), clouds(2, 4000, 0.7)
    boundary = find_boundary(np.tile(vectors, (3, 1)), np.tile(truths, 3), np.tile(np.arange(160), 3))
    assert np.mean(boundary.distances(unit(new)) <= boundary.threshold) == pytest.approx(0.95, abs=0.03)


@pytest.mark.parametrize("photos", [10, 20, 30, 50])
def test_nine_in_ten_known_photos_pass_however_few_were_learnt(photos):
    new, shares = unit(clouds(0, 500, 0.7, classes=2)[0]), []
    for seed in range(1, 101):
        boundary = find_boundary(*clouds(seed, photos, 0.7, classes=2), np.arange(photos))
        shares.append(np.mean(boundary.distances(new) <= boundary.threshold))
    assert expected_share_kept(photos) >= 0.9
    assert np.mean(shares) == pytest.approx(expected_share_kept(photos), abs=0.025)


def test_two_odd_photos_among_thirty_let_no_strangers_in():
    vectors, truths = clouds(1, 30, 0.7, classes=3)
    strangers = np.random.default_rng(3).normal(size=(500, 48))
    vectors[:2] = -vectors[:2]
    boundary = find_boundary(vectors, truths, np.arange(30))
    assert np.mean(boundary.distances(unit(strangers)) > boundary.threshold) > 0.95


def test_a_layer_that_varies_little_counts_as_much_as_the_other():
    def two_layers(seed, count):
        faint, truths = clouds(seed, count, 1)
        return np.hstack([np.random.default_rng(seed + 9).normal(size=faint.shape), faint / 100]), truths

    (vectors, truths), (new, new_truths) = two_layers(1, 80), two_layers(2, 400)
    heads = (fit_head(vectors, truths, assign_folds(truths, np.arange(80)), layers) for layers in (1, 2))
    as_one, as_two = (np.mean((new @ head.matrix.T + head.bias).argmax(axis=1) == new_truths) for head in heads)
    assert as_one < 0.5 < 0.9 < as_two


def test_a_class_of_several_kinds_still_refuses_strangers():
    chance = np.random.default_rng(0)
    kinds = chance.normal(size=(40, 128))
    vectors, new = (np.repeat(kinds, 3, axis=0) + chance.normal(0, 0.7, (120, 128)) for _ in range(2))
    boundary = find_boundary(vectors, np.arange(120) // 60, np.arange(120))
    assert np.mean(boundary.distances(unit(new)) <= boundary.threshold) > 0.9
    assert np.mean(boundary.distances(unit(chance.normal(size=(500, 128)))) > boundary.threshold) > 0.95


def test_only_a_picture_that_is_alike_everywhere_and_was_saved_again_is_a_copy():
    chance = np.random.default_rng(0)
    frames = (chance.integers(10, 240, (16, 16, 3)) + chance.integers(-2, 3, (8, 16, 16, 3))).astype(np.uint8)

    def groups(pictures, encodings, times=None):
        times = times or [None] * len(pictures)
        files = [
            Provenance(*each, picture.tobytes()) for *each, picture in zip(encodings, times, pictures, strict=True)
        ]
        return len(set(group_copies(pictures, files)))

    assert groups(frames, [0] * 8) == 8
    assert groups(frames, range(8)) == 1
    assert groups(frames, [0] * 7 + [1]) == 7
    assert groups(frames, range(8), [datetime(2024, 1, 1, 0, 0, second) for second in range(8)]) == 8
    assert groups(frames[[0, 0]], [0, 0]) == 1
    frames[1, 3, 3] ^= 32
    assert groups(frames[:2], range(2)) == 2


def test_shoots_are_runs_of_time_and_need_several_in_most_classes():
    truths, copies = np.arange(8) % 2, np.arange(8)

    def shoots(minutes):
        return find_shoots(truths, copies, [""] * 8, [datetime(2024, 1, 1) + timedelta(minutes=m) for m in minutes])

    assert shoots([0, 1, 2, 3, 600, 601, 620, 640]).numbers.tolist() == [0] * 4 + [1] * 4
    assert shoots(range(8)) is None
    assert shoots([0, 600] * 4) is None
