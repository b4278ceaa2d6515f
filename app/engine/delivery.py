"""Turns a finished batch's outputs into its images' answers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import ImageError
from ..heads.head import NOT_FINITE, Head, Outputs
from .items import Answer
from .queues import PendingImage


class FinishedBatch(NamedTuple):
    jobs: list[PendingImage]
    outputs: Outputs
    provider: str
    started_at: float
    seconds: float
    may_overflow: bool = False
    """An image whose outputs are not finite gets another try in fp32. The heads find those as they read."""

    def deliver(self, heads: Mapping[str, Head[Any]]) -> list[PendingImage]:
        """Answer the jobs. Return those that have overflowed and get another try, which are left unanswered."""
        jobs, outputs, provider, started_at, seconds, may_overflow = self
        values: list[dict[str, Any]] = [{} for _ in jobs]
        overflowed: list[PendingImage] = []
        asked = heads_asked_by(jobs)
        for name, head in heads.items():
            if name in asked and any(options := [job.item.heads.get(name) for job in jobs]):
                for job, found, option, value in zip(jobs, values, options, head.read(outputs, options), strict=True):
                    if type(value) is not ImageError:
                        if option:
                            found[name] = value
                    elif not (may_overflow and value is NOT_FINITE):
                        job.future.resolve(value)
                    elif job not in overflowed:
                        overflowed.append(job)
        for job, found in zip(jobs, values, strict=True):
            if not (overflowed and job in overflowed):
                picture, decoding = job.picture if job.item.keep_picture else None, job.decode_seconds
                queued = started_at - job.submitted_at - decoding
                job.future.resolve(Answer(provider, found, picture, queued, decoding, seconds))
        return overflowed


def heads_asked_by(jobs: list[PendingImage]) -> set[str]:
    asked = [job.item.heads for job in jobs]
    return set().union(*(asked[:1] if asked and asked.count(asked[0]) == len(asked) else asked))
