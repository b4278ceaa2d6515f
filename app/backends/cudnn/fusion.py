"""Joins a program's steps, so that fewer passes go over its activations."""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from .program import Convolution, Formula, Operation, Pointwise, Program, Step, Tensor, leaves, pointwise

# A kernel takes an argument for each, and a formula is walked by recursion.
_MAX_OPERANDS = 16


def fuse(program: Program) -> Program:
    return _join(_join(_without_unread_steps(program), _into_convolution), _into_formula)


def _without_unread_steps(program: Program) -> Program:
    needed = {result.tensor.name for result in program.results.values()}
    steps: list[Step] = []
    for step in reversed(program.steps):
        if step.output.name in needed:
            steps.append(step)
            needed.update(tensor.name for tensor in step.inputs)
    return Program(steps[::-1], program.results)


def _join(program: Program, joined: Callable[[Step, Pointwise], Step | None]) -> Program:
    """Offers `joined` each pointwise step with each step that it alone reads. What it returns replaces both."""
    reads = Counter(result.tensor.name for result in program.results.values())
    for step in program.steps:
        operands = leaves(step.formula) if isinstance(step, Pointwise) else step.inputs
        reads.update(operand.name for operand in operands if isinstance(operand, Tensor))
    steps: list[Step] = []
    for step in program.steps:
        for place in reversed(range(len(steps))):
            if not isinstance(step, Pointwise):
                break
            made = steps[place].output
            is_private = reads[made.name] == 1 and made in step.inputs and made.shape == step.output.shape
            if is_private and (both := joined(steps[place], step)):
                del steps[place]
                step = both
        steps.append(step)
    return Program(steps, program.results)


def _into_convolution(earlier: Step, step: Pointwise) -> Step | None:
    if not isinstance(earlier, Convolution) or earlier.bias is None or earlier.relu:
        return None
    if step.formula == Operation("maximum", (earlier.output, 0.0)):
        return replace(earlier, output=step.output, relu=True)
    others = [tensor for tensor in step.inputs if tensor != earlier.output and tensor.shape == step.output.shape]
    if step.formula.function == "add" and others and len(earlier.inputs) == 1:
        return replace(earlier, inputs=(*earlier.inputs, *others), output=step.output)
    return None


def _into_formula(earlier: Step, step: Pointwise) -> Step | None:
    if not isinstance(earlier, Pointwise) or len(leaves(earlier.formula) + leaves(step.formula)) > _MAX_OPERANDS:
        return None

    def substituted(operation: Operation) -> Operation:
        operands: list[Formula] = [substituted(x) if isinstance(x, Operation) else x for x in operation.operands]
        return Operation(operation.function, tuple(earlier.formula if x == earlier.output else x for x in operands))

    return pointwise(substituted(step.formula), step.output)
