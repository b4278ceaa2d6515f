"""Every head, by the name of the `Result` field that it fills."""

from ..core.spec import ModelSpec
from .base import Head
from .logits import Logits
from .top_k import TopK


def open_heads(spec: ModelSpec, *, feeds_a_gpu: bool = False) -> dict[str, Head]:
    """`feeds_a_gpu` makes it worth starting more slowly, to read each batch more quickly."""
    if feeds_a_gpu:
        from .batch_top_k import BatchTopK
    return {"predictions": BatchTopK(spec) if feeds_a_gpu else TopK(spec), "logits": Logits(spec)}
