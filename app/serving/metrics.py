"""Each process counts in a plain dict and hands over its increments, so totals survive the death of any child."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from types import SimpleNamespace

Counts = dict[tuple[str, ...], float]
"""A key is a metric's name, its label values and, for a histogram, a bucket's bound or `sum`."""

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_BUCKETS: dict[str, tuple[float, ...]] = {
    "stage_seconds": _SECONDS,
    "batch_size": (1, 2, 4, 8, 16, 32, 64, 128, 256),
    "batch_seconds": _SECONDS,
}
_BOUND_NAMES = {name: [*(str(float(bound)) for bound in bounds), "+Inf"] for name, bounds in _BUCKETS.items()}
_METRICS = {
    "requests": ("Counter", "Requests answered; 499 means that the client had left.", ("route", "status")),
    "images": ("Counter", "Images by outcome: ok, or an error code.", ("model", "outcome")),
    "restarts": ("Counter", "Processes replaced after dying or hanging.", ("process",)),
    "step_downs": ("Counter", "Times that a model moved to the next provider in its list.", ("model",)),
    "stage_seconds": ("Histogram", "Time that a request spent in each stage.", ("stage",)),
    "batch_size": ("Histogram", "Images in each model batch.", ("model",)),
    "batch_seconds": ("Histogram", "Time that the model took for each batch.", ("model",)),
    "queued_images": ("Gauge", "Images accepted and not yet answered.", ("model",)),
    "queue_limit_images": ("Gauge", "The bound on queued images.", ("model",)),
    "queued_bytes": ("Gauge", "Bytes of requests being uploaded or answered.", ()),
    "provider": ("Gauge", "Engines that run a model on a provider.", ("model", "provider")),
    "ready": ("Gauge", "1 while the server takes requests.", ()),
}


class Tally(Counts):
    """For one thread only."""

    def __missing__(self, key: tuple[str, ...]) -> float:
        return 0

    def add(self, counts: Counts) -> None:
        for key, count in counts.items():
            self[key] += count

    def observe(self, name: str, labels: Iterable[str], values: Iterable[float]) -> None:
        """Add a value to the histogram of each label."""
        bounds, bound_names = _BUCKETS[name], _BOUND_NAMES[name]
        for label, value in zip(labels, values, strict=True):
            self[name, label, bound_names[bisect_left(bounds, value)]] += 1
            self[name, label, "sum"] += value

    def take(self) -> Counts:
        counts = dict(self)
        self.clear()
        return counts


def render(counts: Counts) -> bytes:
    """Prometheus text."""
    from prometheus_client import core, generate_latest

    families = []
    for name, (kind, description, labels) in _METRICS.items():
        families.append(family := getattr(core, f"{kind}MetricFamily")(f"classify_{name}", description, labels=labels))
        for key in sorted({key[: 1 + len(labels)] for key in counts if key[0] == name}):
            if kind == "Histogram":
                totals = accumulate(counts.get((*key, bound), 0) for bound in _BOUND_NAMES[name])
                family.add_metric(key[1:], list(zip(_BOUND_NAMES[name], totals, strict=True)), counts[(*key, "sum")])
            else:
                family.add_metric(key[1:], counts[key])
    return generate_latest(SimpleNamespace(collect=lambda: families))
