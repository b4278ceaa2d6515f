"""Results and summaries worded for people."""

import sys
from collections import Counter

from ..core.text import count_of, printable
from ..results import Result


def encode_result(result: Result) -> bytes:
    lines = [f"{result.source}  ({result.model} on {result.provider})"]
    for prediction in result.predictions:
        # With no activation, a score need not be a probability.
        score = f"{prediction.score:7.2%}" if 0 <= prediction.score <= 1 else f"{prediction.score:7.4g}"
        lines.append(f"  {score}  {prediction.label}")
    if not result.predictions:
        lines.append("  (no label)")
    if result.logits is not None:
        lines.append(f"  logits: {' '.join(f'{logit:.9g}' for logit in result.logits)}")
    text = "".join(f"{printable(line)}\n" for line in lines)
    return text.encode(sys.stdout.encoding, "backslashreplace")


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr)


def describe_counts(counts: Counter[str], verb: str = "") -> str:
    return f"{counts.total():,}{verb} ({', '.join(f'{name}: {count:,}' for name, count in sorted(counts.items()))})"


def describe_work(providers: Counter[str], failures: Counter[str], seconds: float) -> str:
    done = providers.total()
    text = f"Classified {count_of(done, 'image')}"
    if done:
        where = " and ".join(name if count == done else f"{name} ({count:,})" for name, count in providers.items())
        rate = done / max(seconds, 1e-6)
        text += f" on {where} in {_duration(seconds)} ({rate:,.{int(rate < 100)}f}/s)"
    return f"{text}; {describe_counts(failures, ' failed')}." if failures else f"{text}."


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.{1 if seconds >= 1 else 2}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
