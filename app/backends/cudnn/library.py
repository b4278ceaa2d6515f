"""cuDNN's convolutions, through ctypes. The names and numbers are those of its headers.

cuDNN 9 marks these calls as deprecated. Its graph interface picks the same kernels, but takes three times as long to
plan them.
"""

import ctypes
from ctypes import byref, c_char_p, c_double, c_float, c_int, c_size_t, c_void_p
from functools import partial
from typing import Any

from ...errors import ProviderError
from .network import Launch, Operands
from .program import Convolution

DATA_FLOAT = 0
DATA_HALF = 2
TENSOR_NHWC = 1
CROSS_CORRELATION = 1
TENSOR_OP_MATH = 1
ACTIVATION_RELU = 1
ACTIVATION_IDENTITY = 5
NOT_PROPAGATE_NAN = 0
# The one algorithm that may go without an activation. cuDNN still chooses the kernel.
CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM = 1

# What each pair of `cudnnCreate...` and `cudnnDestroy...` makes: first the handle.
_OBJECTS = ("", "TensorDescriptor", "FilterDescriptor", "ConvolutionDescriptor", "ActivationDescriptor")
_CONVOLVE = [*[c_void_p] * 7, c_int, c_void_p, c_size_t]
SIGNATURES: dict[str, list[Any]] = {
    **{f"cudnnCreate{kind}": [c_void_p] for kind in _OBJECTS},
    **{f"cudnnDestroy{kind}": [c_void_p] for kind in _OBJECTS},
    "cudnnSetStream": [c_void_p, c_void_p],
    "cudnnSetTensor4dDescriptor": [c_void_p, *[c_int] * 6],
    "cudnnSetFilter4dDescriptor": [c_void_p, *[c_int] * 6],
    "cudnnSetConvolution2dDescriptor": [c_void_p, *[c_int] * 8],
    "cudnnSetConvolutionMathType": [c_void_p, c_int],
    "cudnnSetConvolutionGroupCount": [c_void_p, c_int],
    "cudnnSetActivationDescriptor": [c_void_p, c_int, c_int, c_double],
    "cudnnConvolutionForward": [*_CONVOLVE, *[c_void_p] * 3],
    "cudnnConvolutionBiasActivationForward": [*_CONVOLVE, *[c_void_p] * 8],
}
_ONE, _ZERO = byref(c_float(1)), byref(c_float(0))


class Cudnn:
    def __init__(self, library: ctypes.CDLL, stream: int) -> None:
        self._library = library
        library.cudnnGetErrorString.restype = c_char_p
        for name, parameters in SIGNATURES.items():
            getattr(library, name).argtypes = parameters
        self._made: list[tuple[str, c_void_p]] = []
        self._handle = self._create("")
        self._call("cudnnSetStream", self._handle, stream)

    def convolution(self, step: Convolution, batch_size: int, operands: Operands, workspace: int, room: int) -> Launch:
        source, output, window = step.inputs[0], step.output, step.window
        x = self._tensor(batch_size, source.stored_channels, *source.sides)
        y = self._tensor(batch_size, output.stored_channels, *output.sides)
        weights, geometry = self._create("FilterDescriptor"), self._create("ConvolutionDescriptor")
        shape = (output.stored_channels, source.stored_channels // step.groups, *window.size)
        self._call("cudnnSetFilter4dDescriptor", weights, DATA_HALF, TENSOR_NHWC, *shape)
        spacing = (*window.pads, *window.strides, *window.dilations)
        self._call("cudnnSetConvolution2dDescriptor", geometry, *spacing, CROSS_CORRELATION, DATA_FLOAT)
        self._call("cudnnSetConvolutionMathType", geometry, TENSOR_OP_MATH)
        self._call("cudnnSetConvolutionGroupCount", geometry, step.groups)
        algorithm = (CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM, workspace, room)
        convolve = (self._handle, _ONE, x, operands.source, weights, operands.weights, geometry, *algorithm)
        if operands.bias is None:
            return partial(self._call, "cudnnConvolutionForward", *convolve, _ZERO, y, operands.output)

        activation, mode = self._create("ActivationDescriptor"), ACTIVATION_RELU if step.relu else ACTIVATION_IDENTITY
        self._call("cudnnSetActivationDescriptor", activation, mode, NOT_PROPAGATE_NAN, 0)
        add = (_ZERO, y, operands.output) if operands.residual is None else (_ONE, y, operands.residual)
        finish = (self._tensor(1, output.stored_channels, 1, 1), operands.bias, activation, y, operands.output)
        return partial(self._call, "cudnnConvolutionBiasActivationForward", *convolve, *add, *finish)

    def close(self) -> None:
        while self._made:
            kind, pointer = self._made.pop()
            # After a fault on the GPU this fails, and there is nothing to be done about it.
            getattr(self._library, f"cudnnDestroy{kind}")(pointer)

    def _tensor(self, *shape: int) -> c_void_p:
        descriptor = self._create("TensorDescriptor")
        self._call("cudnnSetTensor4dDescriptor", descriptor, TENSOR_NHWC, DATA_HALF, *shape)
        return descriptor

    def _create(self, kind: str) -> c_void_p:
        pointer = c_void_p()
        self._call(f"cudnnCreate{kind}", byref(pointer))
        self._made.append((kind, pointer))
        return pointer

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise ProviderError(f"{function} failed with {self._library.cudnnGetErrorString(status).decode()}")
