"""Every head, by the name of the `Result` field that it fills."""

from ..core.spec import HeadSpec, ModelSpec
from .base import Head
from .further import FurtherHeads
from .logits import Logits
from .top_k import TopK, YesOrNo


def open_heads(spec: ModelSpec, *, feeds_a_gpu: bool = False) -> dict[str, Head]:
    """`feeds_a_gpu` makes it worth starting more slowly, to read each batch more quickly."""
    first, *further = (_open_top_k(head, feeds_a_gpu) for head in spec.heads)
    heads: dict[str, Head] = {"predictions": first, "logits": Logits(spec)}
    if further:
        heads["heads"] = FurtherHeads(further)
    return heads


def _open_top_k(spec: HeadSpec, feeds_a_gpu: bool) -> TopK:
    if spec.yes_or_no:
        return YesOrNo(spec)
    if feeds_a_gpu:
        from .batch_top_k import BatchTopK

        return BatchTopK(spec)
    return TopK(spec)
