"""Checks the choices in `classify learn`, with the class token of the last layer alone and of the last two.

shrinkage FOLDER   held-out log loss and accuracy for each shrinkage. FOLDER has a subfolder for each class.
unknown PHOTOS     how well `unknown` works for broad classes. PHOTOS has one photo for each even ImageNet class,
                   named so that they sort in the classes' order.
"""

import argparse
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
# These objects are shown with an animal, and these animals with a person, so they may not be strangers.
MIXED = {456, 690, 704, 794, 852, 4, 158, 204, 220, 240, 266, 354, 394}
# Each trial gives its classes and its strangers, as ImageNet indices. The first two chose the method.
TRIALS: dict[str, tuple[Sequence[Sequence[int]], Sequence[int]]] = {
    "dogs, birds, insects, primates; objects": (
        [range(151, 269), [*range(7, 25), *range(80, 101), *range(127, 147)], range(300, 327), range(365, 385)],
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
        [
            [*range(7), *range(107, 127), *range(389, 398)],
            [*range(102, 107), *range(330, 339), *range(356, 364)],
            [*range(924, 936), *range(959, 970)],
        ],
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
}


def embeddings(paths: list[str]) -> Floats:
    settings = load_settings(model=DEFAULT_BASE, embedding=True)
    base = seeing_the_whole_frame(load_model(settings.models[0], settings.cache_dir), settings, None)
    with Classifier.from_settings(settings, "many", with_broad_embedding(base, settings.cache_dir)) as classifier:
        embedded = embed(classifier, settings, paths, int)
    return embedded.vectors[[embedded.rows[path] for path in paths]]


def shrinkage(paths: list[str], vectors: Floats) -> None:
    truths = np.unique([Path(path).parent.name for path in paths], return_inverse=True)[1]
    folds = regression.assign_folds(truths, np.arange(len(truths)))
    tested = truths[folds != regression.NEVER_HELD_OUT]
    for value in (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 1.0):
        with patch.object(regression, "_SHRINKAGE", value):
            chances = regression.fit_head(vectors, truths, folds).held_out
        loss, right = -np.log(chances[np.arange(len(tested)), tested]).mean(), (chances.argmax(axis=1) == tested).sum()
        print(f"  shrinkage {value}: log loss {loss:.4f}, {right} of {len(tested)} right")


def unknown(_: list[str], vectors: Floats) -> None:
    def rows_of(indices: Sequence[int]) -> list[int]:
        return [index // 2 for index in indices if index % 2 == 0]

    chance = np.random.default_rng(0)
    for name, (classes, strangers) in TRIALS.items():
        shares, unmixed = [], [index for index in strangers if index not in MIXED]
        for _draw in range(DRAWS):
            shuffled = [chance.permutation(rows_of(indices)) for indices in classes]
            learnt = np.concatenate([rows[:PHOTOS_A_CLASS] for rows in shuffled])
            known = np.concatenate([rows[PHOTOS_A_CLASS:] for rows in shuffled])
            truths = np.concatenate([np.full(len(rows[:PHOTOS_A_CLASS]), at) for at, rows in enumerate(shuffled)])
            boundary = find_boundary(vectors[learnt], truths, np.arange(len(learnt)))
            passes = boundary.distances(unit(vectors)) <= boundary.threshold
            shares.append([passes[rows].mean() for rows in (known, rows_of(strangers), rows_of(unmixed))])
        kept, *let_in = np.mean(shares, axis=0)
        refused = f"{1 - let_in[0]:.1%} of {len(rows_of(strangers))} are unknown, or {1 - let_in[1]:.1%} unmixed"
        print(f"  {name}: {kept:.1%} of {len(known)} pass, {refused}")


def main() -> None:
    checks = {"shrinkage": shrinkage, "unknown": unknown}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=checks)
    parser.add_argument("folder")
    arguments = parser.parse_args()
    vectors = embeddings(paths := sorted(walk([arguments.folder])))
    for layers, part in (("the last layer", np.hsplit(vectors, 2)[0]), ("the last two layers", vectors)):
        print(f"{layers}:")
        checks[arguments.what](paths, part)


if __name__ == "__main__":
    main()
