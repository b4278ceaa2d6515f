"""Lets labelled videos stand for their frames, and keeps the frames of one video together."""

import contextlib
import logging
import os
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from ...config.settings import Limits
from ...core.user_text import count_of
from ...errors import ConfigError, ImageError
from ...sources.reader import Reader
from ...sources.video.named_frames import frame_path, frame_paths, split_frame_path
from ...sources.video.video_kinds import has_video_suffix
from .labelled_photos import LabelledPhotos
from .statistics import independent_cases

logger = logging.getLogger(__name__)


def with_clips_as_frames(labelled: LabelledPhotos, limits: Limits) -> LabelledPhotos:
    """Replace each video by a frame of each second, which takes its labels, split and subfolder."""
    _refuse_clips_across_splits(labelled)
    if not any(map(has_video_suffix, labelled.photos)):
        return labelled
    expanded = LabelledPhotos(from_a_table=labelled.from_a_table)
    # A phone saves a moment of video beside a photo. Learning one and testing on the other would prove nothing.
    stems = {os.path.splitext(path)[0] for path in labelled.photos if not has_video_suffix(clip_of(path))}
    twins = {path for path in filter(has_video_suffix, labelled.photos) if os.path.splitext(path)[0] in stems}
    if twins:
        logger.info("passing over %s with the name of a photo, as a Live Photo's has", count_of(len(twins), "video"))
    with contextlib.closing(Reader(limits.max_bytes)) as reader:
        for path, names in labelled.photos.items():
            if path in twins:
                continue
            for each in _frames_of(path, reader, limits) if has_video_suffix(path) and names != ("",) else [path]:
                expanded.photos[each] = labelled.photos.get(each, names)  # A frame's own label beats its video's.
                if path in labelled.splits:
                    expanded.splits[each] = labelled.splits[path]
                if path in labelled.subfolders:
                    expanded.subfolders[each] = labelled.subfolders[path]
    return expanded


def clip_of(path: str) -> str:
    """Return the video that a frame is of. A photo stands alone."""
    return (split_frame_path(path) or (path,))[0]


def count_clips(paths: Iterable[str]) -> int:
    """Count the independent cases among photos, where the frames of one video are right or wrong together."""
    return independent_cases(map(clip_of, paths))


def with_clips_joined(groups: NDArray[np.intp], paths: Sequence[str]) -> NDArray[np.intp]:
    """Number the groups again from 0, with those that hold frames of one video made one."""
    joined, first = list(range(groups.max() + 1)), dict[str, int]()

    def root(group: int) -> int:
        while joined[group] != group:
            group = joined[group]
        return group

    for group, path in zip(groups.tolist(), paths, strict=True):
        one, other = root(group), root(first.setdefault(clip_of(path), group))
        joined[max(one, other)] = min(one, other)
    return np.unique([root(group) for group in groups.tolist()], return_inverse=True)[1]


def _frames_of(path: str, reader: Reader, limits: Limits) -> list[str]:
    content = path if os.path.isfile(path) else reader.read(path)
    return [frame_path(path, 0)] if isinstance(content, ImageError) else frame_paths(path, content, limits)


def _refuse_clips_across_splits(labelled: LabelledPhotos) -> None:
    splits: dict[str, str] = {}
    for path, split in labelled.splits.items():
        if (other := splits.setdefault(clip := clip_of(path), split)) != split:
            raise ConfigError(f"frames of {clip} are in both the {other} and the {split} split; give a video only one")
