"""Each process counts in a plain dict and hands over its increments, so totals survive the death of any child."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

Key = tuple[str, ...]
Counts = dict[Key, float]
"""A key is a metric's name, its label values and, for a histogram, a bucket's bound or `sum`."""

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_BUCKETS: dict[str, tuple[float, ...]] = {
    "stage_seconds": _SECONDS,
    "batch_size": (1, 2, 4, 8, 16, 32, 64, 128, 256),
    "batch_seconds": _SECONDS,
}
_METRICS = {
    "requests": ("counter", "Requests answered; 499 means that the client had left.", ("route", "status")),
    "images": ("counter", "Images by outcome: ok, or an error code.", ("model", "outcome")),
    "restarts": ("counter", "Processes replaced after dying or hanging.", ("process",)),
    "step_downs": ("counter", "Times that a model moved down the provider ladder.", ("model",)),
    "stage_seconds": ("histogram", "Time that a request spent in each stage.", ("stage",)),
    "batch_size": ("histogram", "Images in each model batch.", ("model",)),
    "batch_seconds": ("histogram", "Time that the model took for each batch.", ("model",)),
    "queued_images": ("gauge", "Images accepted and not yet answered.", ("model",)),
    "queue_limit_images": ("gauge", "The bound on queued images.", ("model",)),
    "queued_bytes": ("gauge", "Bytes of requests being uploaded or answered.", ()),
    "provider": ("gauge", "Engines that run a model on a provider.", ("model", "provider")),
    "ready": ("gauge", "1 while the server takes requests.", ()),
}


class Histogram:
    def __init__(self, counts: Counts, name: str, label: str) -> None:
        self._counts = counts
        self._bounds = _BUCKETS[name]
        self._keys = [(name, label, bound) for bound in _bound_names(name)]
        self._sum = (name, label, "sum")

    def observe(self, value: float) -> None:
        self._counts[self._keys[bisect_left(self._bounds, value)]] += 1
        self._counts[self._sum] += value


class Tally:
    """For one thread only."""

    def __init__(self) -> None:
        self.counts: Counts = defaultdict(float)

    def histogram(self, name: str, label: str) -> Histogram:
        return Histogram(self.counts, name, label)

    def add(self, counts: Mapping[Key, float]) -> None:
        for key, count in counts.items():
            self.counts[key] += count

    def take(self) -> Counts:
        counts = dict(self.counts)
        self.counts.clear()
        return counts


def render(counts: Counts) -> bytes:
    """Prometheus text."""
    from prometheus_client import Metric, generate_latest

    class Snapshot:
        def collect(self) -> Iterator[Metric]:
            for name, (kind, description, label_names) in _METRICS.items():
                metric = Metric(f"classify_{name}", description, kind)
                for values in sorted({key[1 : 1 + len(label_names)] for key in counts if key[0] == name}):
                    labels = dict(zip(label_names, values, strict=True))
                    for suffix, more_labels, value in _samples(counts, kind, (name, *values)):
                        metric.add_sample(metric.name + suffix, labels | more_labels, value)
                yield metric

    snapshot: Any = Snapshot()
    return generate_latest(snapshot)


def _samples(counts: Counts, kind: str, key: Key) -> Iterator[tuple[str, dict[str, str], float]]:
    if kind != "histogram":
        yield "_total" if kind == "counter" else "", {}, counts[key]
        return
    total = 0.0
    for bound in _bound_names(key[0]):
        total += counts.get((*key, bound), 0)
        yield "_bucket", {"le": bound}, total
    yield "_count", {}, total
    yield "_sum", {}, counts[(*key, "sum")]


def _bound_names(name: str) -> list[str]:
    return [*(str(float(bound)) for bound in _BUCKETS[name]), "+Inf"]
