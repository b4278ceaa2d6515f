"""Settles which photos are learnt from, which test the result, and what their classes are called."""

import logging
import unicodedata
from collections import Counter
from typing import NamedTuple

from ...config.settings_loader import suggest
from ...core.spec import ANOMALY_LABEL
from ...core.user_text import count_of, printable, valid_text
from ...errors import ConfigError
from ..evaluation.dataset import NO_LABEL, Unmatched, describe_unmatched
from ..evaluation.labelled_photos import LabelledPhotos

logger = logging.getLogger(__name__)


class TrainingSet(NamedTuple):
    learning: dict[str, str]
    """This gives each photo's class, as a model folder stores it."""
    testing: dict[str, str]
    test_split: str | None
    subfolders: dict[str, str]
    unmatched: list[Unmatched]
    normal: str | None
    """If this is set, an anomaly model is learnt from this class alone."""

    @property
    def left_out(self) -> int:
        return sum(entry.photos for entry in self.unmatched)


def prepare(labelled: LabelledPhotos, normal: str | None) -> TrainingSet:
    photos = _name_classes(labelled)
    named = {path: name for path, name in photos.items() if name}
    # `eval` measures on this split, so it is learnt from only if there is nothing else.
    split = labelled.test_split if any(labelled.splits.get(path) != labelled.test_split for path in named) else None
    testing = {path: name for path, name in named.items() if split and labelled.splits.get(path) == split}
    learning = {path: name for path, name in named.items() if path not in testing}
    unmatched = [Unmatched("", len(photos) - len(named), NO_LABEL)] * (len(photos) > len(named))
    classes = set(learning.values())
    if not classes:
        raise ConfigError("no photo to learn from has a label; give a folder with a subfolder for each class")
    if normal is not None or len(classes) == 1:
        normal = _normal_class(normal, classes)
    else:
        new = Counter(name for name in testing.values() if name not in classes)
        unmatched += [Unmatched(name, count, f"is in the {split} split alone") for name, count in new.items()]
        testing = {path: name for path, name in testing.items() if name in classes}
    for entry in unmatched:
        logger.warning("%s", describe_unmatched(entry))
    if testing:
        logger.info("keeping the %s of the %s split to test with", count_of(len(testing), "photo"), split)
    return TrainingSet(learning, testing, split, labelled.subfolders, unmatched, normal)


def _normal_class(asked: str | None, classes: set[str]) -> str:
    wanted = min(classes) if asked is None else _tidy(asked)
    matches = [wanted] if wanted in classes else [name for name in classes if name.casefold() == wanted.casefold()]
    if len(matches) != 1:
        raise ConfigError(
            f"--normal names {wanted!r}, but the classes to learn from are {', '.join(sorted(classes)):.200}"
            + suggest(wanted, classes)
        )
    if matches[0].casefold() == ANOMALY_LABEL:
        raise ConfigError(f"the normal class cannot be called {matches[0]!r}, which is the other label; rename it")
    if asked is None:
        logger.info("%r is the only class, so the model will call whatever is unlike it %r", wanted, ANOMALY_LABEL)
    return matches[0]


def _name_classes(labelled: LabelledPhotos) -> dict[str, str]:
    """Return each photo's class, or an empty name.

    Names that were typed row by row are one class whatever their letter case, unless they are single letters. So are
    the folders of different splits.
    """
    for path, given_names in labelled.photos.items():
        if len({_tidy(name).casefold() for name in given_names}) > 1:
            raise ConfigError(
                f"{path} is labelled {' and '.join(map(repr, given_names))}; keep one class for each photo"
            )
    photos = {path: "".join(names[:1]) for path, names in labelled.photos.items()}
    learnt = {_tidy(name) for path, name in photos.items() if labelled.splits.get(path, "train") == "train"}
    folds_case = labelled.from_a_table or len({name.casefold() for name in learnt}) == len(learnt)
    spellings, names = dict[str, str](), {"": ""}
    for given, _ in Counter(filter(None, photos.values())).most_common():
        name = _tidy(given)
        key = unicodedata.normalize("NFKC", name).casefold() if folds_case and len(name) > 1 else name
        names[given] = spellings.setdefault(key, name)
        if names[given] != name:
            logger.info("reading the label %r as %r", name, names[given])
    return {path: names[given] for path, given in photos.items()}


def _tidy(given: str) -> str:
    """Spell alike the names that look alike: accents are composed, and any kind of space is one plain space."""
    name = unicodedata.normalize("NFC", valid_text(given))
    visible = name.translate(dict.fromkeys(map(ord, "\u200b\u2060\ufeff\u00ad")))
    return " ".join(visible.split()) or printable(name).replace(" ", "_")
