"""Checks the choices in `classify learn`.

shrinkage FOLDER   held-out log loss and accuracy for each shrinkage. FOLDER has a subfolder for each class.
imagenet PHOTOS    how well `unknown` works for broad classes, and how well plain cosine distance does. PHOTOS has one
                   photo for each even ImageNet class, named so that they sort in the classes' order.
stamps FOLDER      the same on Tux Paint's cut-out photos. Debian's tuxpaint-stamps-default puts them in
                   /usr/share/tuxpaint/stamps.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import numpy as np

from onnx_classify import Classifier
from onnx_classify.cli.learn import DEFAULT_BASE
from onnx_classify.config.settings_loader import load_settings
from onnx_classify.models.derived.backbones import with_broad_embedding
from onnx_classify.models.model_loader import load_model
from onnx_classify.sources.walk import walk
from onnx_classify.tools.training import regression
from onnx_classify.tools.training.embeddings import embed
from onnx_classify.tools.training.regression import Floats
from onnx_classify.tools.training.unknown_threshold import find_boundary, unit
from onnx_classify.tools.training.whole_frame import seeing_the_whole_frame

PHOTOS_A_CLASS, DRAWS = 10, 200
ANIMALS, OBJECTS = range(398), range(398, 922)
BIRDS = [*range(7, 25), *range(80, 101), *range(127, 147)]
WATER_ANIMALS = [*range(7), *range(107, 127), *range(389, 398)]
SMALL_MAMMALS = [*range(102, 107), *range(330, 339), *range(356, 364)]
# Each trial gives its classes and its strangers, as ImageNet indices.
IMAGENET_TRIALS: dict[str, tuple[Sequence[Sequence[int]], Sequence[int]]] = {
    "dogs, birds, insects, primates; objects": (
        [range(151, 269), BIRDS, range(300, 327), range(365, 385)],
        OBJECTS,
    ),
    "boats, buildings, furniture, electronics; animals": (
        [
            [472, 484, 510, 554, 576, 628, 694, 724, 780, 814, 914],
            [410, 424, 442, 498, 500, 536, 538, 580, 634, 660, 668, 682, 698, 718, 832, 884, 888, 900],
            [492, 516, 520, 526, 532, 548, 556, 564, 648, 708, 846, 876, 894, 896],
            [482, 508, 528, 530, 590, 592, 620, 632, 662, 664, 688, 732, 742, 754, 782, 848],
        ],
        ANIMALS,
    ),
    "reptiles, hoofed animals, wild carnivores, produce; objects": (
        [range(33, 69), range(339, 356), range(269, 300), range(936, 958)],
        OBJECTS,
    ),
    "vehicles, clothes, instruments; animals": (
        [
            [408, 436, 444, 468, 586, 612, 654, 656, 670, 690, 734, 802, 864, 866, 870, 874],
            [400, 474, 502, 514, 552, 568, 578, 608, 610, 614, 630, 652, 658, 774, 806, 808, 834, 842],
            [402, 420, 432, 486, 494, 546, 558, 566, 594, 642, 684, 776, 822],
        ],
        ANIMALS,
    ),
    "water animals, small mammals, food and drink; objects": (
        [WATER_ANIMALS, SMALL_MAMMALS, [*range(924, 936), *range(959, 970)]],
        OBJECTS,
    ),
    "containers, tools, sports gear; animals": (
        [
            [412, 438, 440, 478, 504, 544, 572, 588, 666, 720, 738, 756, 790, 804, 898],
            [462, 512, 596, 618, 696, 726, 740, 784, 792, 828, 840, 910],
            [416, 422, 430, 522, 560, 574, 602, 702, 722, 746, 752, 768, 852, 890],
        ],
        ANIMALS,
    ),
    "water animals, small mammals, food with no drink; objects": (
        [WATER_ANIMALS, SMALL_MAMMALS, [*range(924, 936), *range(959, 966)]],
        OBJECTS,
    ),
    # The next three were added after the method was fixed.
    "birds, amphibians and lizards, snakes, spiders and insects, fish; objects": (
        [BIRDS, range(25, 49), range(52, 69), [*range(70, 79), *range(300, 327)], [*range(7), *range(389, 398)]],
        OBJECTS,
    ),
    "hounds, terriers, gun dogs, working dogs, cats and bears; all but mammals": (
        [range(160, 179), range(179, 204), range(205, 222), range(222, 251), range(281, 298)],
        [*range(101), *range(300, 330), *range(398, 1000)],
    ),
    "produce, fungi and flowers, landscapes, birds, primates; objects": (
        [range(936, 958), range(984, 999), range(970, 981), BIRDS, range(365, 385)],
        OBJECTS,
    ),
}
MADE = ("clothes", "hobbies", "household", "medical", "military", "sports", "vehicles")
PLANTS = ("plants/flowers", "food/fruit", "food/vegetables")
# These trials give folders. Coins are the only photos of money.
STAMP_TRIALS: dict[str, tuple[Sequence[str], tuple[str, ...]]] = {
    "flowers, fruit, vegetables, birds, mammals; objects": ([*PLANTS, "animals/birds", "animals/mammals"], MADE),
    "flowers, fruit, vegetables; objects and animals": (PLANTS, (*MADE, "animals")),
    "birds, mammals, fish; objects and plants": (["animals/birds", "animals/mammals", "animals/fish"], MADE + PLANTS),
    "household goods, clothes, coins, road signs; animals": (
        ["household", "clothes", "symbols/money/*/coins", "town/roadsigns"],
        ("animals",),
    ),
}
NO_PHOTOS = re.compile("cartoon|mirror|toys|plastic")

Trials = dict[str, tuple[list[list[int]], list[int]]]


def embeddings(paths: list[str], *, as_learnt: bool = True) -> Floats:
    """Return what `learn` learns from, or else the class token under the publisher's preprocessing."""
    settings = load_settings(model=DEFAULT_BASE, embedding=True)
    base = load_model(settings.models[0], settings.cache_dir)
    if as_learnt:
        base = with_broad_embedding(seeing_the_whole_frame(base, settings, None), settings.cache_dir)
    with Classifier.from_settings(settings, "many", base) as classifier:
        embedded = embed(classifier, settings, paths, int)
    return embedded.vectors[[embedded.rows[path] for path in paths]]


def shrinkage(folder: str) -> None:
    vectors = embeddings(paths := sorted(walk([folder])))
    truths = np.unique([Path(path).parent.name for path in paths], return_inverse=True)[1]
    folds = regression.assign_folds(truths, np.arange(len(truths)))
    tested = truths[folds != regression.NEVER_HELD_OUT]
    for value in (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 1.0):
        with patch.object(regression, "_SHRINKAGE", value):
            chances = regression.fit_head(vectors, truths, folds, layers=2).held_out
        loss, right = -np.log(chances[np.arange(len(tested)), tested]).mean(), (chances.argmax(axis=1) == tested).sum()
        print(f"shrinkage {value}: log loss {loss:.4f}, {right} of {len(tested)} right")


def imagenet(folder: str) -> None:
    def rows_of(indices: Sequence[int]) -> list[int]:
        return [index // 2 for index in indices if index % 2 == 0]

    trials = {name: (list(map(rows_of, own)), rows_of(others)) for name, (own, others) in IMAGENET_TRIALS.items()}
    try_unknown(sorted(walk([folder])), trials)


def stamps(folder: str) -> None:
    row_of: dict[str, int] = {}

    def rows_of(*places: str) -> list[int]:
        found = sorted(path for place in places for path in Path(folder).glob(f"{place}/**/*.png"))
        photos = (path for path in found if not NO_PHOTOS.search(str(path.relative_to(folder))))
        return [row_of.setdefault(str(path), len(row_of)) for path in photos]

    trials = {name: (list(map(rows_of, own)), rows_of(*others)) for name, (own, others) in STAMP_TRIALS.items()}
    try_unknown(list(row_of), trials)


def try_unknown(paths: list[str], trials: Trials) -> None:
    vectors, plain = embeddings(paths), unit(embeddings(paths, as_learnt=False))
    chance = np.random.default_rng(0)
    for name, (classes, strangers) in trials.items():
        shares, own, foreign = [], [], []
        for _ in range(DRAWS):
            shuffled = [chance.permutation(rows) for rows in classes]
            parts = [rows[:PHOTOS_A_CLASS] for rows in shuffled]
            learnt, known = np.concatenate(parts), np.concatenate([rows[PHOTOS_A_CLASS:] for rows in shuffled])
            truths = np.repeat(np.arange(len(parts)), list(map(len, parts)))
            boundary = find_boundary(vectors[learnt], truths, np.arange(len(learnt)))
            passes = boundary.distances(unit(vectors)) <= boundary.threshold
            shares.append([passes[known].mean(), 1 - passes[strangers].mean()])
            means = unit(regression.class_sums(plain[learnt], truths))
            likeness = np.stack([(plain @ near.T).max(axis=1) for near in (means, plain[learnt])], axis=1)
            own.append(likeness[known])
            foreign.append(likeness[strangers])
        kept, refused = np.mean(shares, axis=0)
        # The plain distances get their best case, a threshold that is set with hindsight on the known photos.
        by_mean, by_photo = np.mean(np.concatenate(foreign) < np.quantile(np.concatenate(own), 0.1, axis=0), axis=0)
        print(f"{name}: {kept:.1%} of {len(known)} pass, {refused:.1%} of {len(strangers)} are unknown")
        print(f"  plain cosine, passing 90%: {by_mean:.1%} by the nearest mean, {by_photo:.1%} by the nearest photo")


def main() -> None:
    checks = {"shrinkage": shrinkage, "imagenet": imagenet, "stamps": stamps}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=checks)
    parser.add_argument("folder")
    arguments = parser.parse_args()
    checks[arguments.what](arguments.folder)


if __name__ == "__main__":
    main()
