from itertools import combinations

import numpy as np

from onnx_classify.backends.fused.buffers import ALIGNMENT, lay_out
from onnx_classify.backends.fused.program import Operation, Program, ProgramOutput, Tensor, pointwise


def program_of(tensors, sources, results):
    steps = [pointwise(Operation("add", tuple(read)), tensor) for tensor, read in zip(tensors, sources, strict=True)]
    return Program(steps, {tensor.name: ProgramOutput(tensor, None) for tensor in results}, "float16")


def test_a_chain_takes_turns_between_two_buffers():
    tensors = [Tensor(str(place), 64, 16) for place in range(20)]
    program = program_of(tensors, [[], *([tensor] for tensor in tensors[:-1])], tensors[-1:])
    assert lay_out(program).size == 2 * (8 * 8 * 16 * 2)


def test_tensors_that_are_needed_at_the_same_time_never_overlap():
    chance = np.random.default_rng(0)
    for _ in range(50):
        tensors = [Tensor(str(place), *map(int, chance.integers(1, 90, 2))) for place in range(15)]
        sources = [[tensors[n] for n in chance.integers(0, place, 2)] if place else [] for place in range(15)]
        results = [tensors[-1], tensors[chance.integers(15)]]
        layout = lay_out(program_of(tensors, sources, results))
        assert all(offset % ALIGNMENT == 0 for offset in layout.offsets.values())
        for place in range(15):
            later = {tensors[place], *results, *(tensor for read in sources[place:] for tensor in read)}
            spans = [
                (start := layout.offsets[tensor.name], start + 2 * tensor.stored_values)
                for tensor in later.intersection(tensors[: place + 1])
            ]
            assert max(end for _, end in spans) <= layout.size
            assert all(a[1] <= b[0] for a, b in combinations(sorted(spans), 2))
