"""Numbers the shots of a folder that follow each other closely."""

from collections import defaultdict
from datetime import datetime, timedelta
from functools import cached_property

from ..photo_keys import PhotoKey


class Bursts:
    """Add every photo before asking for a number. Each number is used once in a job, and they count from 1."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._times: defaultdict[str, dict[str, str]] = defaultdict(dict)

    def add(self, photo: PhotoKey, taken: str | None) -> None:
        if taken:
            self._times[photo[0]].setdefault(photo[1], taken)

    def taken(self, photo: PhotoKey) -> str | None:
        return self._times.get(photo[0], {}).get(photo[1])

    def number(self, photo: PhotoKey) -> int | None:
        return self._numbers.get(photo[0], {}).get(photo[1])

    @cached_property
    def _numbers(self) -> dict[str, dict[str, int]]:
        numbers: dict[str, dict[str, int]] = {}
        count = 0
        for folder, texts in sorted(self._times.items()):
            times = {name: datetime.fromisoformat(text) for name, text in texts.items()}
            if not all(time.tzinfo for time in times.values()):  # Only the clocks' own readings can be compared then.
                times = {name: time.replace(tzinfo=None) for name, time in times.items()}
            numbers[folder], last = {}, None
            for name in sorted(times, key=times.__getitem__):
                count += last is None or (times[name] - last) / timedelta(seconds=1) > self._seconds
                numbers[folder][name], last = count, times[name]
        return numbers
