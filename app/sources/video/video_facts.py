"""Reads when, where and with what a video was taken."""

import contextlib
import re
from datetime import datetime

import numpy as np

from ...config.settings import Limits
from ...core.user_text import valid_text
from ...errors import ImageError
from ...images.formats.capture import Capture, camera_name
from .clips import Clip

_APPLE = "com.apple.quicktime"
# Apple's date is local, with its offset. The containers' own date is in UTC.
_DATES = (f"{_APPLE}.creationdate", "creation_time")
_PLACES = (f"{_APPLE}.location.iso6709", "location")
_MAKES = (f"{_APPLE}.make", "com.android.manufacturer", "make")
_MODELS = (f"{_APPLE}.model", "com.android.model", "model")
_DEGREES = re.compile(r"([+-]\d{1,2}(?:\.\d+)?)([+-]\d{1,3}(?:\.\d+)?)(?![\d.])")


def video_facts(name: str, video: str | bytes, limits: Limits) -> Capture:
    facts = Capture()
    with contextlib.suppress(ImageError), Clip(name, video, limits) as clip:
        if clip.recording:
            facts = _from_tags({key.lower(): valid_text(value).strip() for key, value in clip.recording.tags.items()})
            with contextlib.closing(clip.chosen(lambda _: True, 1)) as samples:  # Only a frame says how it is turned.
                height, width, _ = np.shape(next(samples).image())
            facts = facts._replace(width=width, height=height)
    return facts


def _from_tags(tags: dict[str, str]) -> Capture:
    date, place, make, model = (
        next(filter(None, map(tags.get, keys)), "") for keys in (_DATES, _PLACES, _MAKES, _MODELS)
    )
    facts = Capture(camera=camera_name(make, model))
    with contextlib.suppress(ValueError):
        if (taken := datetime.fromisoformat(date)).year > 1970:  # A clock that was never set gives 1904 or 1970.
            facts = facts._replace(taken=taken.isoformat())
    if (found := _DEGREES.match(place)) and abs(float(found[1])) <= 90 and abs(float(found[2])) <= 180:
        facts = facts._replace(latitude=float(found[1]), longitude=float(found[2]))
    return facts
