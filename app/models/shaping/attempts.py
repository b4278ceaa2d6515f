"""Makes the best copy that can be proved: one for any batch, or else one with only its shapes folded."""

import logging
from pathlib import Path
from typing import NamedTuple

from ...config.settings import ModelSettings
from ...core.failures import describe, is_out_of_memory
from ...core.inputs import varies_by_request
from ...core.spec import ModelSpec
from .batch_axes import free_operands
from .batching import free_batch
from .folding import fold, has_arithmetic_to_fold, read_graph
from .idle_nodes import drop_idle_nodes
from .proof import Proof
from .single import for_one_image
from .static_graph import CannotShapeError, StaticGraph

logger = logging.getLogger(__name__)

Shapes = dict[str, tuple[int | str, ...]]


class ShapingOutcome(NamedTuple):
    shapes: Shapes | None = None
    """These are the shapes of the copy's inputs and outputs. There are none if the original stays in use."""
    reason: str | None = None
    """This says why the batch axis could not be freed, or the shapes not folded."""


def write_best_copy(spec: ModelSpec, settings: ModelSettings, path: Path) -> ShapingOutcome:
    """Return an outcome that holds for good, and raise a failure that another run may not have."""
    try:
        return _best_copy(spec, settings, path)
    except CannotShapeError as error:
        return ShapingOutcome(reason=str(error))
    except Exception as error:
        # The value of a further input may be at fault.
        if isinstance(error, OSError) or is_out_of_memory(error) or spec.further_inputs:
            raise
        return ShapingOutcome(reason=f"its shapes could not be followed on the CPU: {describe(error)}")


def _best_copy(spec: ModelSpec, settings: ModelSettings, path: Path) -> ShapingOutcome:
    graph = read_graph(spec.path, spec.all_output_names)
    has_one_size, may_fold = bool(spec.fixed_batch_size or spec.one_at_a_time), has_arithmetic_to_fold(graph)
    if not (has_one_size or may_fold):
        return ShapingOutcome()
    for tensor in spec.further_inputs:
        if varies_by_request(spec, tensor):
            raise CannotShapeError(f"its input {tensor.name!r} has no fixed shape")
    logger.info("preparing %s for batches of any size, which is needed only once", spec.name)
    proof = Proof(spec, settings)
    fold(graph, proof.feed())
    proof.run_original()
    try:
        return _proved(_for_any_batch(graph, spec), spec, proof, path, any_batch=True)
    except CannotShapeError as error:
        if not (has_one_size and may_fold):
            raise
        return _proved(graph, spec, proof, path, any_batch=False)._replace(reason=str(error))


def _for_any_batch(folded: StaticGraph, spec: ModelSpec) -> StaticGraph:
    graph, image = folded.copy(), spec.image_input.name
    for node in graph.nodes:
        free_operands(graph, node)
    drop_idle_nodes(graph)
    if graph.shapes[image][0] > 1:
        for_one_image(graph, image)
    free_batch(graph, image)
    return graph


def _proved(graph: StaticGraph, spec: ModelSpec, proof: Proof, path: Path, *, any_batch: bool) -> ShapingOutcome:
    batched = [spec.image_input.name, *graph.outputs]
    shapes: Shapes = {name: graph.shape(name) for name in (*batched, *(t.name for t in spec.further_inputs))}
    if any_batch:
        shapes |= {name: ("batch", *shapes[name][1:]) for name in batched}
    graph.save(path, shapes)
    try:
        proof.check(path, any_batch=any_batch)
    except CannotShapeError:
        for file in path.parent.iterdir():
            file.unlink()
        raise
    return ShapingOutcome(shapes)
