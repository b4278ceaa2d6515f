"""Two versions of a model, mounted as Kubernetes mounts them, and clients that tell them apart."""

import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
from onnx import TensorProto, helper

from ..support import RED, solid_image, write_model
from .servers import top_label, wait_for

RED_PHOTO = solid_image(RED)
VERSIONS = {"english": (["red", "green", "blue"], [0, 1, 2]), "german": (["blau", "rot", "grün"], [2, 0, 1])}
"""Each version's labels, and the channel behind each. One's scores with the other's labels never say red."""
RED_IN = {"english": "red", "german": "rot"}


class Volume:
    """Each file is a link through `..data`, which is swapped in one step."""

    def __init__(self, folder):
        self.folder = folder
        for version, (labels, channels) in VERSIONS.items():
            (folder / version).mkdir()
            (folder / version / "labels.txt").write_text("\n".join(labels), encoding="utf-8")
            write_reordering_model(folder / version / "model.onnx", channels)
        self.swap("english")
        for name in ("model.onnx", "labels.txt"):
            (folder / name).symlink_to(f"..data/{name}")
        self.flags = ["-m", folder / "model.onnx", "--labels", folder / "labels.txt"]

    def swap(self, version):
        (self.folder / "..new").symlink_to(version)
        (self.folder / "..new").replace(self.folder / "..data")


def write_reordering_model(path, channels):
    nodes = [
        helper.make_node("ReduceMean", ["input"], ["means"], axes=[2, 3], keepdims=0),
        helper.make_node("MatMul", ["means", "order"], ["logits"]),
    ]
    inputs, outputs = [("input", TensorProto.FLOAT, ["n", 3, 32, 32])], [("logits", TensorProto.FLOAT, ["n", 3])]
    return write_model(path, nodes, inputs, outputs, {"order": 10 * np.eye(3, dtype=np.float32)[:, channels]})


def reload_status(server):
    return server.client.get("/models").json()["reload"]


def reload(server):
    """Send SIGHUP, and give the status once that reload has succeeded or failed."""
    before = server.metric("reloads_total")
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: server.metric("reloads_total") > before, 120)
    return wait_for(lambda: not (status := reload_status(server))["under_way"] and status)


@contextmanager
def under_load(server, image=RED_PHOTO, clients=3, pause=0.01):
    """Counts each (top label, model hash), or (status, body) for a request that failed."""
    stop, answers = threading.Event(), Counter()

    def keep_asking():
        seen = Counter()
        while not stop.wait(pause):
            reply = server.predict(image)
            if reply.status_code == 200:
                seen[reply.json()["results"][0]["predictions"][0]["label"], reply.headers["x-model-hash"]] += 1
            else:
                seen[reply.status_code, reply.text] += 1
        return seen

    with ThreadPoolExecutor(clients) as pool:
        asking = [pool.submit(keep_asking) for _ in range(clients)]
        try:
            yield answers
        finally:
            stop.set()
    for each in asking:
        answers.update(each.result())


def swap_and_reload(server, volume, times, measure):
    """Under load, checking every answer. Gives what `measure` found after each reload."""
    expected, measured = set(), []
    with under_load(server) as answers:
        for turn in range(times):
            volume.swap(version := ("german", "english")[turn % 2])
            assert (error := reload(server)["error"]) is None, error
            expected.add((RED_IN[version], server.client.get("/models").json()["models"][0]["content_hash"]))
            assert top_label(server.predict(RED_PHOTO)) == RED_IN[version]
            measured.append(measure())
    assert len({content_hash for _, content_hash in expected}) == 2
    assert set(answers) == expected
    return measured
