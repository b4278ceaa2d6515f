"""Triton with dynamic batching, DALI and a fused ResNet-50, from the server inside the `nvidia-pytriton` wheel.

A request is the JPEG's bytes alone, and a reply is ten numbers with no labels: the least work that Triton allows.
"""

import importlib.metadata
import os
import shutil
import sys
import tempfile
from pathlib import Path

from common import knob

HERE = Path(__file__).parent
CONFIG = f"""
backend: "python"
max_batch_size: {knob("batch")}
input {{ name: "jpeg" data_type: TYPE_UINT8 dims: -1 allow_ragged_batch: true }}
output {{ name: "best" data_type: TYPE_FP32 dims: 10 }}
dynamic_batching {{}}
instance_group {{ count: {knob("instances")} kind: KIND_MODEL }}
"""


def main() -> None:
    root = Path(str(importlib.metadata.distribution("nvidia-pytriton").locate_file("pytriton/tritonserver")))
    version, stub = "{}.{}".format(*sys.version_info), "triton_python_backend_stub"
    if not (root / "backends" / "python" / stub).exists():
        (root / "python_backend_stubs" / version / stub).chmod(0o755)
        shutil.copy(root / "python_backend_stubs" / version / stub, root / "backends" / "python")
    (server := root / "bin" / "tritonserver").chmod(0o755)

    models = Path(tempfile.mkdtemp())
    shutil.copytree(HERE, models / "resnet" / "1")
    shutil.copy(HERE / "triton_model.py", models / "resnet" / "1" / "model.py")
    (models / "resnet" / "config.pbtxt").write_text(CONFIG)
    # The stub takes its packages from the first Python on the path.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    options = {
        "model-repository": models,
        "backend-directory": root / "backends",
        "backend-config": "python,shm-default-byte-size=67108864",
        "http-address": "127.0.0.1",
        "http-port": knob("port"),
        "allow-grpc": "false",
        "allow-metrics": "false",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    os.execv(server, [str(server), "--disable-auto-complete-config", *flags])


if __name__ == "__main__":
    main()
