"""A finished batch's outputs to its images' answers."""

from typing import NamedTuple

import numpy as np

from .backlog import Job
from .errors import ImageError
from .readout import to_scores, top_classes
from .runner import Outputs
from .seam import Answer
from .spec import Activation

_NOT_FINITE = "the model's output holds NaN or infinity; check its recipe and further inputs, or try --precision fp32"


class FinishedBatch(NamedTuple):
    jobs: list[Job]
    outputs: Outputs
    provider: str
    started_at: float
    seconds: float

    def deliver(self, activation: Activation) -> None:
        jobs, outputs, provider, started_at, seconds = self
        with np.errstate(all="ignore"):
            finite = np.asarray(np.isfinite(outputs).all(axis=1)).tolist()
            best = top_classes(to_scores(outputs, activation), max(job.item.top_k for job in jobs))
        indices, scores = (part.tolist() for part in best)
        for row, job in enumerate(jobs):
            item = job.item
            if not finite[row]:
                job.resolve(ImageError("inference_failed", _NOT_FINITE))
                continue
            job.resolve(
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
