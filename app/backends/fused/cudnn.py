"""cuDNN's convolutions. The names and numbers are those of its headers.

cuDNN 9 marks these calls as deprecated. Its graph interface picks the same kernels, but takes three times as long to
plan them.
"""

import ctypes
from ctypes import byref, c_double, c_int, c_size_t, c_void_p
from typing import Any

from .network import Launch, Operands
from .nvidia_library import ONE, ZERO, NvidiaLibrary, Workspace
from .program import Convolution

DATA_FLOAT = 0
DATA_HALF = 2
TENSOR_NHWC = 1
CROSS_CORRELATION = 1
TENSOR_OP_MATH = 1
FMA_MATH = 3
ACTIVATION_RELU = 1
ACTIVATION_IDENTITY = 5
PROPAGATE_NAN = 1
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
    "cudnnGetConvolutionForwardWorkspaceSize": [*[c_void_p] * 5, c_int, c_void_p],
    "cudnnConvolutionForward": [*_CONVOLVE, *[c_void_p] * 3],
    "cudnnConvolutionBiasActivationForward": [*_CONVOLVE, *[c_void_p] * 8],
}


class Cudnn(NvidiaLibrary):
    def __init__(self, library: ctypes.CDLL, stream: int, workspace: Workspace, *, half: bool, tf32: bool) -> None:
        super().__init__(library, SIGNATURES, "cudnnGetErrorString")
        self._workspace, self._type = workspace, DATA_HALF if half else DATA_FLOAT
        self._math = TENSOR_OP_MATH if half or tf32 else FMA_MATH
        self._handle = self.create("cudnnCreate")
        self.call("cudnnSetStream", self._handle, stream)

    def convolution(self, step: Convolution, batch_size: int, operands: Operands) -> Launch:
        channels, outputs, window = step.inputs[0].stored_channels, step.output.stored_channels, step.window
        x, y = (
            self._tensor(batch_size, channels, *window.sides),
            self._tensor(batch_size, outputs, *window.output_sides),
        )
        weights, geometry = self.create("cudnnCreateFilterDescriptor"), self.create("cudnnCreateConvolutionDescriptor")
        shape = (outputs, channels // step.groups, *window.size)
        self.call("cudnnSetFilter4dDescriptor", weights, self._type, TENSOR_NHWC, *shape)
        spacing = (*window.pads, *window.strides, *window.dilations)
        self.call("cudnnSetConvolution2dDescriptor", geometry, *spacing, CROSS_CORRELATION, DATA_FLOAT)
        self.call("cudnnSetConvolutionMathType", geometry, self._math)
        self.call("cudnnSetConvolutionGroupCount", geometry, step.groups)
        algorithm, room = CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM, c_size_t()
        self.call(
            "cudnnGetConvolutionForwardWorkspaceSize", self._handle, x, weights, geometry, y, algorithm, byref(room)
        )
        self._workspace.ask_for(room.value)

        function, finish = "cudnnConvolutionForward", [ZERO, y, operands.output]
        if operands.bias is not None:
            activation = self.create("cudnnCreateActivationDescriptor")
            mode = ACTIVATION_RELU if step.activation else ACTIVATION_IDENTITY
            self.call("cudnnSetActivationDescriptor", activation, mode, PROPAGATE_NAN, 0)
            added = finish if operands.residual is None else [ONE, y, operands.residual]
            finish = [*added, self._tensor(1, outputs, 1, 1), operands.bias, activation, y, operands.output]
            function = "cudnnConvolutionBiasActivationForward"
        convolve = (self._handle, ONE, x, operands.source, weights, operands.weights, geometry, algorithm)
        return lambda: self.call(function, *convolve, self._workspace.address, self._workspace.size, *finish)

    def _tensor(self, *shape: int) -> c_void_p:
        descriptor = self.create("cudnnCreateTensorDescriptor")
        self.call("cudnnSetTensor4dDescriptor", descriptor, TENSOR_NHWC, self._type, *shape)
        return descriptor
