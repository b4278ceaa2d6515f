"""From an inference request to its output tensor."""

from collections.abc import Iterable, Sequence

from ...core.spec import Activation, ModelSpec
from ...heads.base import ask_for
from ...results import Prediction
from ..request import Request
from ..service import Model, raise_first_error
from .metadata import DATATYPES, TensorMetadata, output_shape
from .requests import LENGTH_BYTES, Inference


class Tensor(TensorMetadata, omit_defaults=True):
    data: Sequence[float | str] | None = None
    parameters: dict[str, int] | None = None


async def infer(request: Request, model: Model, asked: Inference) -> tuple[Tensor, bytes]:
    """The output, and its data if that was asked for in binary. The request has been admitted."""
    spec, inputs = model.spec, [model.bind(values) for values in asked.values]
    results = await request.classify(asked.uploads, inputs, ask_for(1, logits=True))
    # A tensor has no place for one image's error.
    raise_first_error(results)
    rows = [result.logits or [] for result in results]
    if asked.classification:
        ranked = [rank(spec, row, "none", asked.classification) for row in rows]
        texts = [f"{p.score:f}:{p.index}:{p.label}" for predictions in ranked for p in predictions]
        output = Tensor(spec.output.name, "BYTES", [len(rows), len(ranked[0])], None if asked.binary else texts)
        return output, pack_strings(map(str.encode, texts)) if asked.binary else b""
    output = Tensor(spec.output.name, DATATYPES[spec.output.dtype], [len(rows), *output_shape(spec, len(rows[0]))])
    if asked.binary:
        return output, pack_numbers(rows, spec.output.dtype)
    output.data = [value for row in rows for value in row]
    return output, b""


def pack_numbers(values: Sequence[Sequence[float]], dtype: str) -> bytes:
    import numpy as np

    return np.array(values, dtype).tobytes()


def pack_strings(elements: Iterable[bytes]) -> bytes:
    return b"".join(len(data).to_bytes(LENGTH_BYTES, "little") + data for data in elements)


def rank(spec: ModelSpec, outputs: list[float], activation: Activation, top_k: int) -> list[Prediction]:
    """One image's top classes, scored in another way than the model's own."""
    import numpy as np

    from ...heads.top_k import rank as rank_outputs

    [indices], [scores], _ = rank_outputs(activation, np.array([outputs]), top_k)
    named = spec.labels and spec.labels[spec.yes_or_no :]
    return [
        Prediction(index, named[index] if named else str(index), score)
        for index, score in zip(indices, scores, strict=True)
    ]
