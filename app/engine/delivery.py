"""A finished batch's outputs to its images' answers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import ImageError
from ..heads.base import Head, Outputs
from .items import Answer
from .queues import Job


class FinishedBatch(NamedTuple):
    jobs: list[Job]
    outputs: Outputs
    provider: str
    started_at: float
    seconds: float

    def deliver(self, heads: Mapping[str, Head]) -> None:
        jobs, outputs, provider, started_at, seconds = self
        values: list[dict[str, Any]] = [{} for _ in jobs]
        for name, head in heads.items():
            options = [job.item.heads.get(name) for job in jobs]
            if any(options):
                for job, found, option, value in zip(jobs, values, options, head.read(outputs, options), strict=True):
                    if type(value) is ImageError:
                        job.future.resolve(value)
                    elif option:
                        found[name] = value
        for job, found in zip(jobs, values, strict=True):
            picture = job.picture if job.item.keep_picture else None
            queued = started_at - job.submitted_at - job.decode_seconds
            job.future.resolve(Answer(provider, found, picture, queued, job.decode_seconds, seconds))
