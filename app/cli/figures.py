"""Prints what a command has found, as JSON or as lines."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import click

from ..core.user_text import printable

_NAMES = {"gpu_decoding": "GPU decoding", "fused": "fused form", "cuda_graphs": "CUDA graphs"}


def print_figures(fields: Mapping[str, Any], lines: Iterable[str], as_json: bool) -> None:
    click.echo(json.dumps(fields) if as_json else "\n".join(map(printable, lines)))


def gain_lines(gains: Mapping[str, Mapping[str, Any]]) -> Iterator[tuple[str, str]]:
    """Yield titles and texts for a model's gains. Those that are lacking for one reason share a line."""
    by_reason: dict[str | None, list[str]] = {None: []}
    for name, gain in gains.items():
        by_reason.setdefault(gain["why_not"], []).append(_NAMES.get(name, name))
    yield "Has", ", ".join(by_reason.pop(None)) or "no speed-up"
    for reason, names in by_reason.items():
        yield "Lacks", f"{', '.join(names)}: {reason}"
