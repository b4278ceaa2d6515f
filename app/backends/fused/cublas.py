"""cuBLASLt's matrix products, with the bias, a residual sum and the activation inside. The names are its headers'."""

import ctypes
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from typing import Any

from ...errors import ProviderError
from .network import Launch, Operands
from .nvidia_library import ONE, ZERO, NvidiaLibrary, Workspace
from .program import Linear

CUDA_R_32F = 0
CUDA_R_16F = 2
CUBLAS_OP_T = 1
CUBLAS_COMPUTE_32F = 68
CUBLAS_COMPUTE_32F_FAST_TF32 = 77
CUBLASLT_MATMUL_DESC_TRANSA = 3
CUBLASLT_MATMUL_DESC_EPILOGUE = 7
CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8
CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1
CUBLASLT_EPILOGUE_BIAS = 4
CUBLASLT_EPILOGUE_RELU_BIAS = 6
CUBLASLT_EPILOGUE_GELU_BIAS = 36

_EPILOGUES = {"": CUBLASLT_EPILOGUE_BIAS, "relu": CUBLASLT_EPILOGUE_RELU_BIAS, "gelu": CUBLASLT_EPILOGUE_GELU_BIAS}
# cuBLAS chooses among the kernels that need no more than this, and says how much its choice needs.
_MOST_WORKSPACE_BYTES = 32 << 20
_SET = [c_void_p, c_int, c_void_p, c_size_t]
SIGNATURES: dict[str, list[Any]] = {
    **{f"cublasLt{kind}Destroy": [c_void_p] for kind in ("", "MatmulDesc", "MatrixLayout", "MatmulPreference")},
    "cublasLtCreate": [c_void_p],
    "cublasLtMatmulDescCreate": [c_void_p, c_int, c_int],
    "cublasLtMatmulDescSetAttribute": _SET,
    "cublasLtMatrixLayoutCreate": [c_void_p, c_int, c_uint64, c_uint64, c_int64],
    "cublasLtMatmulPreferenceCreate": [c_void_p],
    "cublasLtMatmulPreferenceSetAttribute": _SET,
    "cublasLtMatmulAlgoGetHeuristic": [*[c_void_p] * 7, c_int, c_void_p, c_void_p],
    "cublasLtMatmul": [*[c_void_p] * 14, c_size_t, c_void_p],
}


class _Choice(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace_bytes", c_size_t),
        ("state", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


class Cublas(NvidiaLibrary):
    def __init__(self, library: ctypes.CDLL, stream: int, workspace: Workspace, *, half: bool, tf32: bool) -> None:
        super().__init__(library, SIGNATURES, "cublasLtGetStatusName")
        self._stream, self._workspace, self._type = stream, workspace, CUDA_R_16F if half else CUDA_R_32F
        self._compute = CUBLAS_COMPUTE_32F_FAST_TF32 if tf32 and not half else CUBLAS_COMPUTE_32F
        self._handle, self._preference = self.create("cublasLtCreate"), self.create("cublasLtMatmulPreferenceCreate")
        most = c_uint64(_MOST_WORKSPACE_BYTES)
        self._set("MatmulPreference", self._preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, most)

    def linear(self, step: Linear, batch_size: int, operands: Operands) -> Launch:
        """cuBLAS stores matrices by columns, so it works out the transposed product."""
        channels, outputs = step.inputs[0].stored_channels, step.output.stored_channels
        rows = batch_size * step.output.positions
        product = self.create("cublasLtMatmulDescCreate", self._compute, CUDA_R_32F)
        self._set("MatmulDesc", product, CUBLASLT_MATMUL_DESC_TRANSA, c_int(CUBLAS_OP_T))
        self._set("MatmulDesc", product, CUBLASLT_MATMUL_DESC_EPILOGUE, c_int(_EPILOGUES[step.activation]))
        self._set("MatmulDesc", product, CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(operands.bias))
        weights, x, y = self._matrix(channels, outputs), self._matrix(channels, rows), self._matrix(outputs, rows)
        choice, count = _Choice(), c_int()
        layouts = (weights, x, y, y, self._preference)
        self.call("cublasLtMatmulAlgoGetHeuristic", self._handle, product, *layouts, 1, byref(choice), byref(count))
        if not count.value:
            raise ProviderError(f"cuBLAS has no kernel for a product of {rows} x {channels} x {outputs}")
        self._workspace.ask_for(choice.workspace_bytes)
        added = (ZERO, operands.output, y) if operands.residual is None else (ONE, operands.residual, y)
        multiply = (self._handle, product, ONE, operands.weights, weights, operands.source, x, *added)
        finish, room = (operands.output, y, byref(choice)), self._workspace
        return lambda: self.call("cublasLtMatmul", *multiply, *finish, room.address, room.size, self._stream)

    def _matrix(self, rows: int, columns: int) -> c_void_p:
        return self.create("cublasLtMatrixLayoutCreate", self._type, rows, columns, rows)

    def _set(self, kind: str, descriptor: c_void_p, attribute: int, value: Any) -> None:
        self.call(f"cublasLt{kind}SetAttribute", descriptor, attribute, byref(value), sizeof(value))
