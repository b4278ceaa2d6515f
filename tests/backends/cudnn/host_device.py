"""Stands in for the GPU: the real kernels, compiled for the CPU, and convolutions by NumPy."""

import ctypes
import subprocess

import numpy as np

from app.backends.cudnn.network import Network

# With one thread in all, a kernel's own loop takes every item.
_AS_ONE_THREAD = """
#include <math.h>
#include <stddef.h>
#define __global__
#define __device__ static
const struct { unsigned x; } blockIdx{0}, threadIdx{0}, blockDim{1}, gridDim{1};
static int min(int a, int b) { return a < b ? a : b; }
static int max(int a, int b) { return a > b ? a : b; }
static float to_float(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
static unsigned short to_half(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }
"""
_GUARD = 256


def at(address, shape, dtype=np.float16):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


class HostDevice:
    def __init__(self, folder):
        self._folder, self._blocks = folder, []

    def allocate(self, size):
        """Full of NaN, which spreads from any value that is read before it is written."""
        block = np.full(size + 2 * _GUARD, 0xFF, np.uint8)
        start = -block.ctypes.data % _GUARD
        self._blocks.append((block, start + size))
        return block.ctypes.data + start

    def upload(self, data):
        address = self.allocate(len(data))
        ctypes.memmove(address, data, len(data))
        return address

    def compile(self, source):
        library = self._folder / f"kernels{hash(source)}.so"
        if not library.exists():
            command = ["c++", "-x", "c++", "-shared", "-fPIC", "-w", "-o", library, "-"]
            subprocess.run(command, input=_AS_ONE_THREAD + source, text=True, check=True)
        self._library = ctypes.CDLL(library)

    def run_kernel(self, name, count, addresses, numbers):
        getattr(self._library, name)(count, *map(ctypes.c_void_p, addresses), *numbers)

    def convolution(self, step, batch_size, operands):
        def tensor(address, like):
            return at(address, (batch_size, *like.sides, like.stored_channels))

        def launch():
            window, source = step.window, tensor(operands.source, step.inputs[0])
            output = tensor(operands.output, step.output)
            # A GPU writes while it still reads.
            output[:] = np.nan
            source = np.pad(source.astype(np.float32), [(0, 0), *((pad, pad) for pad in window.pads), (0, 0)])
            reach = [(side - 1) * gap + 1 for side, gap in zip(window.size, window.dilations, strict=True)]
            views = np.lib.stride_tricks.sliding_window_view(source, reach, (1, 2))
            views = views[
                :, :: window.strides[0], :: window.strides[1], :, :: window.dilations[0], :: window.dilations[1]
            ]
            assert views.shape[:3] == output.shape[:3]
            depth = source.shape[3] // step.groups
            weights = at(operands.weights, (step.groups, output.shape[3] // step.groups, *window.size, depth))
            assert weights.nbytes == len(step.weights)
            patches = views.reshape(-1, step.groups, depth, *window.size).transpose(1, 0, 3, 4, 2)
            matrices = weights.astype(np.float32).reshape(*weights.shape[:2], -1).transpose(0, 2, 1)
            total = (patches.reshape(*patches.shape[:2], -1) @ matrices).transpose(1, 0, 2).reshape(output.shape)
            if operands.residual:
                total += tensor(operands.residual, step.output)
            if operands.bias:
                total += at(operands.bias, output.shape[3:])
            output[:] = np.maximum(total, 0) if step.relu else total

        return launch

    def record(self, launches):
        def replay():
            for launch in launches:
                launch()
            assert all((block[end:] == 0xFF).all() for block, end in self._blocks), "a step wrote out of bounds"

        return replay

    def close(self):
        self._blocks.clear()


def run_program(program, images, folder):
    """`images` are channels last."""
    device = HostDevice(folder)
    image = device.upload(images.astype(np.float16).tobytes())
    network = Network(program, device)
    # As the runtime does it: a small batch, a larger one, and then one that shares its memory.
    for size in (1, len(images) + 1, len(images)):
        launch, results = network.prepare(size, image)
    launch()
    return {
        name: at(results[name], (len(images), *result.dimensions), np.float32).copy()
        for name, result in program.results.items()
    }
