"""What calling cuDNN and cuBLAS through ctypes has in common."""

import ctypes
from collections.abc import Callable, Mapping
from ctypes import byref, c_char_p, c_float, c_void_p
from typing import Any

from ...errors import ProviderError

ONE, ZERO = byref(c_float(1)), byref(c_float(0))


class Workspace:
    """Scratch memory that all calls share. It grows to what the libraries ask for, and earlier graphs keep theirs."""

    def __init__(self, allocate: Callable[[int], int]) -> None:
        self._allocate, self._wanted = allocate, 0
        self.address = self.size = 0

    def ask_for(self, size: int) -> None:
        self._wanted = max(self._wanted, size)

    def provide(self) -> None:
        wanted, self._wanted = self._wanted, 0
        if wanted > self.size:
            self.address, self.size = self._allocate(wanted), wanted


class NvidiaLibrary:
    def __init__(self, library: ctypes.CDLL, signatures: Mapping[str, list[Any]], status_name: str) -> None:
        """`status_name` is the library's function that spells out an error."""
        self._library, self._status_name = library, getattr(library, status_name)
        self._status_name.restype = c_char_p
        for name, parameters in signatures.items():
            getattr(library, name).argtypes = parameters
        self._made: list[tuple[str, c_void_p]] = []

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise ProviderError(f"{function} failed with {self._status_name(status).decode()}")

    def create(self, function: str, *arguments: Any) -> c_void_p:
        """Make a handle or a descriptor, which lasts until `close`."""
        pointer = c_void_p()
        self.call(function, byref(pointer), *arguments)
        self._made.append((function.replace("Create", "Destroy"), pointer))
        return pointer

    def close(self) -> None:
        while self._made:
            destroy, pointer = self._made.pop()
            # After a fault on the GPU this fails, and there is nothing to be done about it.
            getattr(self._library, destroy)(pointer)
