"""Holds labelled photos as every layout gives them, and knows the names that splits go by."""

from dataclasses import dataclass, field

Photos = dict[str, tuple[str, ...]]
"""This maps a photo's path to its class names, if any. A photo outside any class folder has the empty name."""

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_BESIDE_A_SPLIT = {"set", "data", "images", "labels", "instances", "annotations", "split", "seg"}


@dataclass
class LabelledPhotos:
    photos: Photos = field(default_factory=dict)
    splits: dict[str, str] = field(default_factory=dict)
    """This gives a photo's split, if it has one: `train`, `validation` or `test`."""
    subfolders: dict[str, str] = field(default_factory=dict)
    """This gives the folder that a photo lies in below its class's, or its place in a table, as a sign of its shoot."""
    from_a_table: bool = False

    @property
    def test_split(self) -> str | None:
        """Return the split to measure on, which must have labels."""
        labelled = {split for path, split in self.splits.items() if any(self.photos[path])}
        return next((split for split in ("test", "validation") if split in labelled), None)

    def add(self, other: "LabelledPhotos", split: str | None) -> None:
        self.photos |= other.photos
        self.splits |= dict.fromkeys(other.photos, split) if split else other.splits
        self.subfolders |= other.subfolders
        self.from_a_table |= other.from_a_table


def split_named(name: str) -> str | None:
    """Return the split that a name such as `Train`, `seg_test` or `val_images` stands for, if any."""
    words = name.casefold().replace("-", " ").replace("_", " ").split()
    telling = [word for word in words if word not in _BESIDE_A_SPLIT]
    return _SPLITS.get(telling[0]) if len(telling) == 1 else None
