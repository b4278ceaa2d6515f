"""Groups a library's copies, with the best first. It needs no model."""

import functools
import os
from collections import defaultdict
from collections.abc import Mapping

from ...core.recipe import Recipe
from ...images.formats.header import RAW
from ..training.copies import group_copies
from ..training.photo_store import Look, PhotoStore, thumbnails_of, with_store
from .closer_look import CloserLook
from .library import Library, decoded, each_file_once

# Phones save HEIC and hand out larger JPEGs, while web sites turn JPEGs into WebP or AVIF.
_FORMAT_RANKS = {"HEIC": 1, "WEBP": -1, "AVIF": -1}


def find_duplicates(library: Library) -> list[list[str]]:
    """Return the groups in the order in which their photos were found."""
    settings, model = library.settings, library.settings.models[0]
    # SigLIP sees photos in this way, so what a search by words has read need not be read again.
    recipe = Recipe(size=(224, 224), filter="bicubic", scale=1, region=model.region, bit_depth=model.bit_depth)

    return with_store(settings, recipe, lambda store: _groups(library, store, recipe))


def _groups(library: Library, store: PhotoStore, recipe: Recipe) -> list[list[str]]:
    digests = library.index(store, lambda new, _: decoded(library.settings, recipe, new))
    path_of = {digest: path for path, digest in digests.items()}
    looks, closer_look = store.looks(path_of), CloserLook(store, library.settings, recipe, path_of)
    # Only a first page or frame is seen, so a file with more is a copy only of the very same file.
    stills = [digest for digest in path_of if not looks[digest].has_more_frames]

    @functools.cache
    def confirms(*rows: int) -> bool:
        return closer_look.confirms({stills[row]: looks[stills[row]] for row in rows})

    thumbnails = thumbnails_of([looks[digest] for digest in stills])
    numbers = group_copies(thumbnails, [looks[digest].provenance for digest in stills], confirms)
    group_of = dict(zip(stills, numbers.tolist(), strict=True))
    groups: defaultdict[object, dict[str, bytes]] = defaultdict(dict)
    for path, digest in digests.items():
        groups[group_of.get(digest, digest)][path] = digest
    ranked = [_best_first(group, looks, closer_look) for group in groups.values() if len(group) > 1]
    store.save()
    return [paths for paths in ranked if len(paths) > 1]


def _best_first(group: Mapping[str, bytes], looks: Mapping[bytes, Look], closer_look: CloserLook) -> list[str]:
    lineages = closer_look.lineages({digest: looks[digest] for digest in group.values()})
    # Files with the very same pixels hold no more than the smallest of them.
    by_size = sorted(map(looks.__getitem__, lineages), key=lambda look: -look.file_bytes)
    smallest = {look.provenance.pixels: look for look in by_size}

    def merit(path: str) -> tuple[float, ...]:
        look, lineage = looks[group[path]], lineages[group[path]]
        return (
            look.format == RAW,
            lineage.real_pixels,
            look.format != "GIF",
            -look.pixel_count,
            look.provenance.taken is not None,
            not lineage.is_derived,
            _FORMAT_RANKS.get(smallest[look.provenance.pixels].format, 0),
            smallest[look.provenance.pixels].file_bytes,
            look.format in ("JPEG", *_FORMAT_RANKS),  # No lossy copy has the very same pixels as its original.
        )

    def merit_on_disk(path: str) -> tuple[float, ...]:
        return (
            not os.path.islink(path),
            -os.path.getmtime(path) if os.path.exists(path) else 0,
            looks[group[path]].file_bytes,  # The rest is metadata.
            -len(path),  # A file manager adds to the name of a copy.
        )

    merits = {path: merit(path) for path in group}
    if len(set(merits.values())) == len(group):  # No two are then one file, and the disk need not be asked.
        return sorted(group, key=merits.__getitem__, reverse=True)
    # A link is no copy of its target, and removing the target for it would lose the photo.
    return list(each_file_once(sorted(group, key=lambda path: merits[path] + merit_on_disk(path), reverse=True)))
