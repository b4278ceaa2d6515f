import shutil

import pytest

from app.gpu import launching
from app.gpu.device import import_cupy

from . import emulation


@pytest.fixture(scope="module", params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request, tmp_path_factory):
    if request.param == "real":
        yield import_cupy(tmp_path_factory.getbasetemp())
        return
    if not shutil.which("g++"):
        pytest.skip("needs g++, to run the kernels on the CPU")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launching, "load_driver", lambda: emulation.driver)
        yield emulation.cupy
