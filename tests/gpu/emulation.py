"""A stand-in for CuPy and the CUDA driver that runs our kernels as C++ on the CPU, through `emulator.h`."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

SANITIZE = "TEST_SANITIZE_KERNELS"
"""Set it in a process that has AddressSanitizer preloaded."""


@functools.cache
def _compile(source):
    checks = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"] if os.environ.get(SANITIZE) else []
    header = Path(__file__).with_name("emulator.h")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernels.so"
        command = [
            "g++",
            "-std=c++20",
            "-O1",
            "-ffp-contract=off",
            "-w",
            "-shared",
            "-fPIC",
            *checks,
            "-include",
            header,
        ]
        subprocess.run([*command, "-x", "c++", "-", "-o", library], input=source.encode(), check=True)
        return ctypes.PyDLL(str(library))  # it keeps the GIL, so that launches cannot overlap


class Pointer:
    def __init__(self, ptr, owner=None):
        self.ptr, self._owner = ptr, owner

    def __add__(self, offset):
        return Pointer(self.ptr + offset, self)

    def copy_to_host(self, address, size):
        ctypes.memmove(address, self.ptr, size)


_kernels = []
_leftovers = np.random.default_rng(0).integers(0, 256, 4099, np.uint8)


def _allocate(size):
    """As on a GPU, new memory holds whatever was there before."""
    array = np.empty(size, np.uint8)
    array[: 1 << 22] = np.resize(_leftovers, min(size, 1 << 22))
    return Pointer(array.ctypes.data, array)


def _kernel(source, name, options=()):
    _kernels.append((_compile(source), name))
    return SimpleNamespace(kernel=Pointer(len(_kernels)), compile=_nothing)


def _nothing(*_, **__):
    return 0


def _handle(**_):
    return SimpleNamespace(ptr=0, synchronize=_nothing, record=_nothing)


def _copy(target, source, size, *_):
    ctypes.memmove(target, source, size)
    return 0


def _launch(function, columns, rows, _depth, threads, _y, _z, _shared, _stream, arguments, _extra):
    assert type(columns) is type(rows) is type(threads) is int  # ctypes takes nothing else without being told
    library, name = _kernels[function.value - 1]
    return library.launch(getattr(library, name), columns, rows, threads, arguments)


_graphs = [None]


def _create_graph(handle, _flags):
    handle._obj.value = len(_graphs)
    _graphs.append([])
    return 0


def _add_node(handle, graph, before, count, settings):
    nodes, node = _graphs[graph.value], settings._obj
    assert (count.value, before and before._obj.value) == ((1, len(nodes)) if nodes else (0, None))
    # The driver copies the arguments at once.
    values = [ctypes.c_uint64.from_address(at).value for at in (ctypes.c_void_p * 3).from_address(node.arguments)]
    nodes.append((ctypes.c_void_p(node.function), list(node.sizes), [ctypes.c_uint64(value) for value in values]))
    handle._obj.value = len(nodes)
    return 0


def _instantiate(handle, graph, _flags):
    handle._obj.value = graph.value
    return 0


def _launch_graph(graph, stream):
    return any(
        _launch(function, *sizes, stream, (ctypes.c_void_p * 3)(*map(ctypes.addressof, values)), None)
        for function, sizes, values in _graphs[graph.value]
    )


def _destroy_graph(graph):
    _graphs[graph.value] = None


driver = SimpleNamespace(
    cuGraphCreate=_create_graph,
    cuGraphAddKernelNode=_add_node,
    cuGraphInstantiateWithFlags=_instantiate,
    cuGraphLaunch=_launch_graph,
    cuGraphDestroy=_nothing,
    cuGraphExecDestroy=_destroy_graph,
    cuCtxGetCurrent=_nothing,
    cuCtxSetCurrent=_nothing,
    cuEventRecord=_nothing,
    cuStreamWaitEvent=_nothing,
    cuMemcpyAsync=_copy,
    cuLaunchKernel=_launch,
)
cupy = SimpleNamespace(
    RawKernel=_kernel,
    RawModule=lambda code, options: SimpleNamespace(get_function=functools.partial(_kernel, code)),
    cuda=SimpleNamespace(
        Device=lambda _: SimpleNamespace(use=_nothing),
        alloc=_allocate,
        Memory=_allocate,
        MemoryPool=lambda: SimpleNamespace(malloc=_allocate),
        alloc_pinned_memory=bytearray,
        Stream=_handle,
        Event=_handle,
        runtime=SimpleNamespace(
            hostRegister=_nothing,
            hostUnregister=_nothing,
            getDevice=_nothing,
            deviceGetAttribute=lambda *_: 1,
            CUDARuntimeError=RuntimeError,
        ),
    ),
)
