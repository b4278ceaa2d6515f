"""ImageNet-1k's class names and WordNet ids, which timm's configs leave out. `data/README.md` credits them."""

import functools
from pathlib import Path

from .files import Labels


@functools.cache
def imagenet_labels() -> Labels:
    lines = (Path(__file__).with_name("data") / "imagenet-1k.txt").read_text("utf-8").splitlines()
    wordnet_ids, names = zip(*(line.split(" ", 1) for line in lines), strict=True)
    return Labels(names, "ImageNet-1k", wordnet_ids)


def with_imagenet(labels: Labels) -> Labels:
    """Add the WordNet ids to ImageNet-1k's names, or the names to its ids. Other labels stay as they are."""
    if len(labels.names) != 1000 or labels.wordnet_ids:
        return labels
    imagenet = imagenet_labels()
    if labels.names == imagenet.wordnet_ids:
        return imagenet._replace(origin=labels.origin)
    # Published lists differ in case, in how many synonyms they keep, and in a few names such as "crane bird".
    alike = sum(
        _first_name(ours) == _first_name(theirs) for ours, theirs in zip(imagenet.names, labels.names, strict=True)
    )
    return labels._replace(wordnet_ids=imagenet.wordnet_ids) if alike >= 990 else labels


def _first_name(label: str) -> str:
    return label.partition(",")[0].replace("_", " ").lower()
