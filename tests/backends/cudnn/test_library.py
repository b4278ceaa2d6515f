"""Our copy of cuDNN's interface against the headers in its wheel."""

import ctypes
import re
import sys
from pathlib import Path

import pytest

from app.backends.cudnn import library


@pytest.fixture(scope="module")
def headers():
    paths = [path for entry in sys.path for path in Path(entry).glob("nvidia/cudnn/include/*.h")]
    if not paths:
        pytest.skip("needs the cuda extra")
    return re.sub(r"/\*.*?\*/", "", "".join(path.read_text() for path in paths), flags=re.DOTALL)


def test_every_constant_has_cudnns_value(headers):
    ours = {name: value for name, value in vars(library).items() if name.isupper() and isinstance(value, int)}
    assert ours == {name: int(re.search(rf"\bCUDNN_{name}\b[^=,]*= (\d+)", headers)[1]) for name in ours}
    assert len(ours) > 5


def test_every_function_takes_cudnns_parameters(headers):
    def passed_as(parameter):
        if re.search(r"\*|Descriptor_t|Handle_t|Stream_t", parameter):
            return ctypes.c_void_p
        return {"size_t": ctypes.c_size_t, "double": ctypes.c_double}.get(parameter.split()[0], ctypes.c_int)

    for name, ours in library.SIGNATURES.items():
        declared = re.search(rf"^{name}\((.*?)\)", headers, re.DOTALL | re.MULTILINE)[1].split(",")
        assert ours == [passed_as(parameter) for parameter in declared], name
