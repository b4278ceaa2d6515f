"""A finished batch's outputs to its images' answers."""

from collections.abc import Callable
from typing import NamedTuple

from ..backends.ort.runner import Outputs
from ..errors import ImageError
from ..heads.top_k import Ranking
from .interface import Answer
from .queues import Job

_NOT_FINITE = "the model's output holds NaN or infinity; check its recipe and further inputs, or try --precision fp32"


class FinishedBatch(NamedTuple):
    jobs: list[Job]
    outputs: Outputs
    provider: str
    started_at: float
    seconds: float

    def deliver(self, rank: Callable[[Outputs, int], Ranking]) -> None:
        jobs, outputs, provider, started_at, seconds = self
        indices, scores, finite = rank(outputs, max(job.item.top_k for job in jobs))
        for row, job in enumerate(jobs):
            item = job.item
            if not finite[row]:
                job.future.resolve(ImageError("inference_failed", _NOT_FINITE))
                continue
            job.future.resolve(
                Answer(
                    provider,
                    indices[row][: item.top_k],
                    scores[row][: item.top_k],
                    outputs[row].tolist() if item.logits else None,
                    job.picture if item.keep_picture else None,
                    started_at - job.submitted_at - job.decode_seconds,
                    job.decode_seconds,
                    seconds,
                )
            )
