"""Reads labelled photos in the layouts that people, labelling tools and data-set sites make."""

import logging
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from ...config.settings import Limits
from ...core.folder_names import UNSURE, label_of
from ...core.safe_writing import explain_os_error
from ...core.user_text import count_of
from ...errors import ConfigError
from ...sources.finding import Finder, is_archive
from ...sources.names import has_picture_suffix, is_hidden
from ...sources.video.video_kinds import has_video_suffix
from ...sources.walk import walk
from . import exported_labels
from .labelled_clips import with_clips_as_frames
from .labelled_photos import LabelledPhotos, Photos, split_named
from .photo_locator import TABLES_FOLDER, NamesNoPhotos
from .table import read_table

logger = logging.getLogger(__name__)

_Tree = dict[str, tuple[str, ...]]
"""This maps a photo's path to the names of the folders that lead to it."""

_TABLE_SUFFIXES = (".csv", ".tsv", *exported_labels.SUFFIXES)
_NAME_OF_A_TABLE = re.compile(r"(?i)label|metadata|annotation|classes|train|truth")
_NAME_OF_NO_TABLE = re.compile(r"(?i)submission|\.resume\.json$")
_DEFAULT_LIMITS = Limits()
_WRAPPERS = {"images", "data", "dataset", "photos"}
_MARKS_FOLDERS = ("labels", "Annotations", TABLES_FOLDER, "masks")
# Elsewhere this can be a true class, such as that of bottles without a label.
_NO_CLASS_AT_ROBOFLOW = "Unlabeled"
_NO_CLASS_AT_FIFTYONE = "_unlabeled"
_NAMED_BY_ROBOFLOW = re.compile(r"\.rf\.\w+\.\w+$")


def read_photos(source: Path, limits: Limits = _DEFAULT_LIMITS) -> Photos:
    """Return the photos to measure a model on, which are those of the test split if there is one."""
    labelled = read_labelled(source, to_learn=False, limits=limits)
    if not (split := labelled.test_split):
        return labelled.photos
    photos = {path: names for path, names in labelled.photos.items() if labelled.splits.get(path) == split}
    logger.info("measuring on the %s of the %s split", count_of(len(photos), "photo"), split)
    return photos


def read_labelled(
    source: Path, normal: str | None = None, *, to_learn: bool = True, limits: Limits = _DEFAULT_LIMITS
) -> LabelledPhotos:
    """Read a folder, an archive or a table. Photos that lie in no class folder at all are of the class `normal`."""
    if not os.path.exists(source) or (has_picture_suffix(source.name) and not source.is_dir()):
        fault = "is one photo" if os.path.exists(source) else "does not exist"
        raise ConfigError(f"{source} {fault}; give a folder with a subfolder for each class, or a CSV file")
    if is_archive(os.fspath(source)):
        labelled = _Reader(normal, to_learn, on_disk=False).read(source, _archive_tree(os.fspath(source), normal))
    elif source.is_dir():
        labelled = _Reader(normal, to_learn, on_disk=True).read(source, _folder_tree(source))
    else:
        labelled = _read_any_table(source)
    for path, names in labelled.photos.items():
        if _NO_CLASS_AT_ROBOFLOW in names and _NAMED_BY_ROBOFLOW.search(path):
            labelled.photos[path] = tuple(name for name in names if name != _NO_CLASS_AT_ROBOFLOW)
    return with_clips_as_frames(_without_unlabelled_splits(labelled), limits)


class _Reader:
    def __init__(self, normal: str | None, to_learn: bool, *, on_disk: bool) -> None:
        self._normal, self._to_learn, self._on_disk = normal, to_learn, on_disk

    def read(self, folder: Path, tree: _Tree, split: str | None = None) -> LabelledPhotos:
        tops = _tops(tree)
        splits = {} if split or self._normal in tops else _splits_among(tops)
        if self._on_disk and (table := _table_in(folder, tree, has_splits=bool(splits))):
            return table
        if "images" in tops and not splits:
            self._refuse_marks(folder, "images")
        if splits:
            return self._read_splits(folder, tree, splits)
        if not tops:
            return self._read_loose(folder, tree, split)
        if len(tops) == 1 and tops[0] != self._normal:
            inner = _below(tree, tops[0])
            self._refuse_marks(folder, tops[0])
            wraps = tops[0].casefold() in _WRAPPERS or tops[0] == folder.name
            if (wraps and _tops(inner)) or _splits_among(_tops(inner)) or self._has_table(folder / tops[0]):
                return self.read(folder / tops[0], inner, split)
            if wraps and not split:
                return self._read_loose(folder / tops[0], inner, split)
            # A model's labels tell whether the one folder is a class, but a model that is yet to be learnt has none.
            if len(_tops(inner)) > 1 and self._to_learn and self._normal is None:
                raise ConfigError(
                    f"{folder} holds the one folder {tops[0]!r}, and that holds {_listed(_tops(inner))}; if those are "
                    f"the classes, give {folder / tops[0]}, or to learn from normal photos, pass --normal {tops[0]}"
                )
        if not split:
            _refuse_split_among_classes(folder, tree)
        return _read_class_folders(tree)

    def _read_splits(self, folder: Path, tree: _Tree, splits: dict[str, str]) -> LabelledPhotos:
        labelled = LabelledPhotos()
        for name, split in splits.items():
            labelled.add(self.read(folder / name, _below(tree, name), split), split)
        if not any(map(any, labelled.photos.values())):
            remedy = "a label table" if self._on_disk else "unpack it, if it has a label table"
            raise ConfigError(
                f"{folder} holds {_listed(_tops(tree))}, which look like splits, but no labels were found in them; "
                f"give each a subfolder for each class, or {remedy}. If they are classes, rename {min(splits)!r}"
            )
        if others := [name for name in _tops(tree) if name not in splits]:
            logger.info("reading the splits %s, and passing over %s", _listed(splits), _listed(others))
        return labelled

    def _read_loose(self, folder: Path, tree: _Tree, split: str | None) -> LabelledPhotos:
        if tree and self._normal is not None and split in (None, "train"):
            return LabelledPhotos(dict.fromkeys(tree, (self._normal,)))
        if split:
            return LabelledPhotos(dict.fromkeys(tree, ("",)))
        raise ConfigError(
            f"{folder} has no subfolder with photos in it; make one for each class, or give a CSV of paths and labels"
            + ". To learn from normal photos alone, pass --normal with a name for them" * bool(tree)
        )

    def _has_table(self, folder: Path) -> bool:
        return self._on_disk and any(_NAME_OF_A_TABLE.search(path.name) for path in _possible_tables(folder))

    def _refuse_marks(self, folder: Path, only: str) -> None:
        found = [name for name in _MARKS_FOLDERS if self._on_disk and name != only and (folder / name).is_dir()]
        if found:
            raise ConfigError(
                f"{folder} holds {only!r} and {found[0]!r}, but no label table that we read; export it as a folder for "
                "each class, a CSV, COCO JSON or CVAT XML. If those two are classes, rename one"
            )


def _refuse_split_among_classes(folder: Path, tree: _Tree) -> None:
    tops = _tops(tree)
    for name in filter(split_named, tops):
        classes = {top.casefold() for top in tops if top != name}
        if shared := [inner for inner in _tops(_below(tree, name)) if inner.casefold() in classes]:
            raise ConfigError(
                f"{folder} holds {shared[0]!r} both by itself and inside {name!r}, which looks like a split; put the "
                f"classes to learn from in {folder / 'train'}, or if {name!r} is a class, rename it"
            )


def _read_class_folders(tree: _Tree) -> LabelledPhotos:
    """Below a class's folder there may be a folder for each split, and below that one for each shoot."""
    inside = [folders for folders in tree.values() if folders]
    has_splits = all(folders[1:] and split_named(folders[1]) for folders in inside)
    labelled = LabelledPhotos()
    for path, folders in tree.items():
        labelled.photos[path] = (label_of(folders[0]) if folders and folders[0] != _NO_CLASS_AT_FIFTYONE else "",)
        labelled.subfolders[path] = "".join(folders[1 + has_splits :][:1])
        if has_splits and folders:
            labelled.splits[path] = split_named(folders[1]) or ""
    return labelled


def _splits_among(names: Collection[str]) -> dict[str, str]:
    """Return the folders that are splits. One alone among others is a class, as `train` is among vehicles."""
    splits = {name: split for name in names if (split := split_named(name))}
    kinds = set(splits.values())
    return splits if len(splits) == len(names) or (len(kinds) > 1 and "train" in kinds) else {}


def _table_in(folder: Path, tree: _Tree, *, has_splits: bool) -> LabelledPhotos | None:
    """Return what the folder's label table says, or its tables if there is one for each split."""
    tables, tops = dict[Path, LabelledPhotos](), _tops(tree)
    for path in _possible_tables(folder):
        try:
            tables[path] = _read_any_table(path)
        except NamesNoPhotos:
            continue
        except ConfigError as error:
            # Results and notes lie beside photos too, and a test split's table often lacks its labels.
            if _NAME_OF_A_TABLE.search(path.name) and split_named(path.stem) != "test":
                raise
            logger.info("passing over a file that is no label table: %s", error.message)
    if not tables:
        return None
    if len(tables) > 1 and not all(split_named(path.stem) for path in tables):
        names = _listed(path.name for path in tables)
        raise ConfigError(f"{folder} holds several label tables, {names}; give the path of the one to use")
    labelled = LabelledPhotos()
    for path, table in tables.items():
        labelled.add(table, None if table.splits else split_named(path.stem))
    folders = {os.path.normpath(path): names for path, names in tree.items() if names}
    placed = {path: folders[key] for path in labelled.photos if (key := os.path.normpath(path)) in folders}
    if has_splits:
        labelled.splits = {path: kind for path in placed if (kind := split_named(placed[path][0]))} | labelled.splits
    elif len(tops) > 1 and not labelled.splits:
        pairs = {(label_of(names[0]), "".join(labelled.photos[path])) for path, names in placed.items()}
        one_to_one = len(pairs) == len({top for top, _ in pairs}) == len({label for _, label in pairs})
        if one_to_one and all(label.isdigit() or label.casefold() == top.casefold() for top, label in pairs):
            return None  # The table only repeats the class folders, by name or by number.
        if not all(_NAME_OF_A_TABLE.search(path.name) for path in tables) or _names_the_folders(labelled, tops):
            raise ConfigError(
                f"{folder} has the folders {_listed(tops)}, but {min(tables).name} labels their photos otherwise; give "
                "that table's path to follow it, or move it away to follow the folders"
            )
        labelled.subfolders |= {path: names[0] for path, names in placed.items() if not labelled.subfolders.get(path)}
    logger.info("reading the labels from %s", ", ".join(map(str, tables)))
    return labelled


def _names_the_folders(labelled: LabelledPhotos, folders: Iterable[str]) -> bool:
    labels = {name.casefold() for names in labelled.photos.values() for name in names}
    return any(label_of(folder).casefold() in labels for folder in folders)


def _possible_tables(folder: Path) -> list[Path]:
    with explain_os_error(f"cannot read the folder {folder}"):
        names = sorted(name for name in os.listdir(folder) if name.lower().endswith(_TABLE_SUFFIXES))
    paths = [folder / name for name in names if not (is_hidden(name) or _NAME_OF_NO_TABLE.search(name))]
    # Some tools leave a JSON file beside every photo.
    tables = [path for path in paths if path.is_file() and (len(paths) <= 20 or _NAME_OF_A_TABLE.search(path.name))]
    return _possible_tables(below) if not tables and (below := folder / TABLES_FOLDER).is_dir() else tables


def _read_any_table(path: Path) -> LabelledPhotos:
    is_exported = path.suffix.lower() in exported_labels.SUFFIXES
    return exported_labels.read_exported_labels(path) if is_exported else read_table(path)


def _without_unlabelled_splits(labelled: LabelledPhotos) -> LabelledPhotos:
    with_labels = {split for path, split in labelled.splits.items() if any(labelled.photos[path])}
    if unlabelled := [path for path, split in labelled.splits.items() if with_labels and split not in with_labels]:
        split = labelled.splits[unlabelled[0]]
        logger.info("passing over the %s split, since its photos have no labels", split)
        for path in unlabelled:
            del labelled.photos[path], labelled.splits[path]
    return labelled


def _folder_tree(folder: Path) -> _Tree:
    with explain_os_error(f"cannot read the folder {folder}"):
        entries = sorted((entry.name, entry.is_dir()) for entry in os.scandir(folder) if not is_hidden(entry.name))
    tree: _Tree = {}
    for name in (name for name, is_folder in entries if is_folder and name != UNSURE):
        top = os.path.join(folder, name)
        tree |= {path: (name, *path[len(top) :].split(os.sep)[1:-1]) for path in walk([top], videos=True)}
    files = (name for name, is_folder in entries if not is_folder)
    loose = (os.fspath(folder / name) for name in files if has_picture_suffix(name) or has_video_suffix(name))
    return tree | dict.fromkeys(loose, ())


def _archive_tree(archive: str, normal: str | None) -> _Tree:
    """Read an archive as a folder, or as the one folder that it holds, in its own order, which is the quickest."""
    tree = {path: tuple(path[len(archive) + 1 :].split("/")[:-1]) for path in Finder(videos=True).pictures(archive)}
    while len(tops := _tops(tree)) == 1 and tops[0] != normal and any(folders[1:] for folders in tree.values()):
        tree = {path: folders[1:] for path, folders in tree.items()}
    depth = 2 if _splits_among(_tops(tree)) else 1
    _require_known_spelling(archive, {path: "".join(folders[:depth]) for path, folders in tree.items()})
    inside = [folders for folders in tree.values() if folders]
    if not inside and normal is None:
        raise ConfigError(f"{archive} has no folder with photos in it, or is damaged; it needs one for each class")
    if inside and (cut := f"{archive}/") in tree:  # The damaged end gets a class, so that reading it gives the cause.
        tree[cut] = inside[-1]
    return {path: folders for path, folders in tree.items() if folders[:1] != (UNSURE,)}


def _require_known_spelling(archive: str, classes: dict[str, str]) -> None:
    from ...sources.archives.archive import Archive

    with explain_os_error(f"cannot read {archive}"), Archive(archive) as opened:
        # A backslash that is left in a name may or may not end its class's folder.
        if opened.may_be_garbled and any(
            not name.isascii() or (not name and "\\" in path[len(archive) :]) for path, name in classes.items()
        ):
            raise ConfigError(
                f"{archive} does not say which code page the names of its class folders are in; give that of the "
                "computer that made it, as in --zip-encoding cp932 (Japanese), gbk (Chinese), cp949 (Korean), "
                "cp866 (Russian) or cp850 (Western European)"
            )


def _tops(tree: _Tree) -> list[str]:
    return sorted({folders[0] for folders in tree.values() if folders})


def _below(tree: _Tree, top: str) -> _Tree:
    return {path: folders[1:] for path, folders in tree.items() if folders[:1] == (top,) and UNSURE not in folders[1:2]}


def _listed(names: Iterable[str]) -> str:
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:6]) + f" and {len(quoted) - 6:,} more" * (len(quoted) > 6)
