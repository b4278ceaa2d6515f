"""SIGHUP and --watch, on real servers."""

import asyncio
import os
import shutil
import signal
import time
from contextlib import ExitStack

import httpx
import numpy as np
import onnx
import psutil
import pytest
from onnx import TensorProto, helper

from onnx_classify import ClassifyError
from onnx_classify.config.settings_loader import load_settings
from onnx_classify.models.card import Card
from onnx_classify.models.graph.summary import CARD_KEY
from onnx_classify.serving.metrics import Tally
from onnx_classify.supervisor.generation import ProcessGeneration

from ..models.checkpoints import map_output
from ..serving.servers import error_of, is_gone, serving, status_of, top_label, wait_for
from ..serving.volume import RED_PHOTO, VERSIONS, Volume, reload, reload_status, swap_and_reload, under_load
from ..support import write_colour_model, write_model
from .test_supervisor import patched

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the supervisor needs POSIX")

# A file in the server's folder says how the fake GPU is to fail. `hold` keeps an engine from loading, and `hold-run`
# keeps one that has loaded from running.
FAKE_GPU = """
import os, sys, time
if "loader" in sys.orig_argv or "engine" in sys.orig_argv:
    from onnx_classify.backends import rungs
    from tests.fakes import OUT_OF_MEMORY, FakeGpu

    rungs.BACKENDS["gpu"] = "tests.fakes:FakeGpu"

    def wait_while(sign):
        while os.path.exists(sign):
            open("held", "w").close()
            time.sleep(0.02)

    def on_open(plan):
        wait_while("hold")
        if os.path.exists("abort"):
            os.abort()
        if os.path.exists("unsupported"):
            raise RuntimeError("no kernel for this operator")
        if os.path.exists("nearly-full"):
            FakeGpu.device.faults.append(lambda size: size > 4 and OUT_OF_MEMORY)

    FakeGpu.device.on_open.append(on_open)
    FakeGpu.device.faults.append(lambda size: wait_while("hold-run"))
"""


@pytest.fixture
def volume(tmp_path):
    return Volume(tmp_path)


@pytest.mark.parametrize("times", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_reloads_under_load_lose_no_request_mix_no_labels_and_leave_nothing_behind(volume, tmp_path, times):
    def footprint():
        processes = [psutil.Process(server.process.pid), *server.children()]
        megabytes = sum(process.memory_info().rss for process in processes) / 1e6
        # Sockets come and go with the clients.
        shared = sum("memfd" in os.path.realpath(f"/proc/{p.pid}/fd/{n}") for p in processes for n in range(200))
        return len(processes), shared, megabytes

    with serving(tmp_path, *volume.flags, "--providers", "cpu", "--workers", 1 + (times > 2)) as server:
        first, *_, last = swap_and_reload(server, volume, times, footprint)
        assert last[:2] == first[:2]
        assert last[2] < first[2] + 10
        assert reload_status(server)["succeeded"] == server.metric("reloads_total", outcome="ok") == times
        assert server.metric("restarts_total") == 0
        assert "Traceback" not in server.log


def test_the_config_is_read_again_and_a_bad_one_leaves_the_old_models_serving(volume, tmp_path):
    config = tmp_path / "server.toml"
    config.write_text("model = 'model.onnx'\nlabels = 'labels.txt'\n")
    with serving(tmp_path, "--config", config, "--providers", "cpu", "-k", 2) as server:
        config.write_text("model = 'model.onnx'\nlables = 'labels.txt'\n")
        error = reload(server)["error"]
        assert (error["code"], "did you mean 'labels'" in error["message"]) == ("bad_config", True)
        assert (str(config) in server.log, "config file server.toml: " in error["message"]) == (True, True)
        assert (server.metric("reloads_total", outcome="bad_config"), server.metric("last_reload_failed")) == (1, 1)

        uploading = server.open_request(RED_PHOTO[:10], length=len(RED_PHOTO))
        wait_for(lambda: server.metric("queued_bytes") == 10)
        tables = "".join(f"[[models]]\nname = '{name}'\nmodel = 'german/model.onnx'\n" for name in "ab")
        config.write_text(f"top_k = 1\nlabels = 'german/labels.txt'\n{tables}[server]\nworkers = 3\n")
        os.killpg(server.process.pid, signal.SIGHUP)
        wait_for(lambda: server.predict(RED_PHOTO, model="b").status_code == 200)
        assert [p["label"] for p in server.predict(RED_PHOTO).json()["results"][0]["predictions"]] == ["rot", "blau"]
        assert error_of(server.predict(RED_PHOTO, model="model")) == (404, "unknown_model")

        # A request that began before the switch is answered by the old model, which stops only then.
        assert len(server.children("engine")) == 2
        uploading.sendall(RED_PHOTO[10:])
        assert status_of(uploading) == 200
        assert server.metric("images_total", model="model") == 1
        status = wait_for(lambda: (status := reload_status(server))["succeeded"] and status)
        assert (status["error"], status["needs_restart"]) == (None, ["workers"])
        assert "need a restart: workers" in server.log
        assert (len(server.children("engine")), server.metric("last_reload_failed")) == (1, 0)


def write_model_that_needs_petabytes(path):
    nodes = [
        helper.make_node("ReduceMean", ["input"], ["means"], axes=[2, 3], keepdims=1),
        helper.make_node("Expand", ["means", "huge"], ["wide"]),
        helper.make_node("ReduceMax", ["wide"], ["logits"], axes=[2, 3], keepdims=0),
    ]
    inputs, outputs = [("input", TensorProto.FLOAT, ["n", 3, 32, 32])], [("logits", TensorProto.FLOAT, ["n", 3])]
    write_model(path, nodes, inputs, outputs, {"huge": np.int64([1, 3, 2**24, 2**24])})


@pytest.mark.slow
def test_models_that_fail_or_do_not_fit_leave_the_old_one_serving(volume, tmp_path):
    def failure(sign=None):
        if sign:
            (tmp_path / sign).touch()
        error = reload(server)["error"]
        if sign:
            (tmp_path / sign).unlink()
        assert len(server.children("engine")) == 1
        return f"{error['code']}: {error['message']}"

    arguments = [*volume.flags, "--providers", "gpu,cpu"]
    with serving(tmp_path, *arguments, env=patched(tmp_path, FAKE_GPU)) as server, under_load(server) as answers:
        volume.swap("german")
        assert failure("abort").startswith("bad_model: the process that loads the model died of signal 6")
        assert failure("unsupported").startswith("no_provider: model cannot run on gpu")
        assert failure("nearly-full").startswith("out_of_memory: model does not fit in memory")
        write_model_that_needs_petabytes(tmp_path / "german/model.onnx")
        assert failure().startswith("out_of_memory")
        (tmp_path / "german/model.onnx").write_text("half a download")
        assert failure().startswith("bad_model")
        assert server.metric("reloads_total", outcome="out_of_memory") == 2
    assert [label for label, _ in answers] == ["red"]


def test_new_models_whose_engine_has_just_failed_do_not_pass_for_loaded(colour_model, monkeypatch):
    async def load():
        settings = load_settings(**colour_model, providers="cann")
        generation = ProcessGeneration(1, settings, Tally(), "", engines_before=1)
        try:
            await generation.load()
        finally:
            await generation.close()

    # With no pauses, `load` looks in every turn of the loop, and so in the one in which the engine is given up.
    monkeypatch.setattr(asyncio, "sleep", lambda _, sleep=asyncio.sleep: sleep(0))
    with pytest.raises(ClassifyError, match="cann"):
        asyncio.run(load())


@pytest.mark.slow
def test_files_swapped_in_the_middle_of_a_reload_are_not_mixed_and_stopping_then_leaves_nothing(volume, tmp_path):
    def hold_a_reload():
        (tmp_path / "held").unlink(missing_ok=True)
        (tmp_path / "hold").touch()
        server.process.send_signal(signal.SIGHUP)
        wait_for((tmp_path / "held").exists)

    arguments = [*volume.flags, "--providers", "gpu", "--workers", 1]
    with serving(tmp_path, *arguments, env=patched(tmp_path, FAKE_GPU)) as server:
        with under_load(server) as answers:
            hold_a_reload()
            volume.swap("german")
            (tmp_path / "hold").unlink()
            wait_for(lambda: reload_status(server)["succeeded"])
        assert top_label(server.predict(RED_PHOTO)) == "rot"
        assert {label for label, _ in answers} <= {"red", "rot"}

        [worker], ask = server.children("http"), lambda: top_label(server.predict(RED_PHOTO))
        worker.kill()
        wait_for(lambda: "replacing it" in server.log)
        assert ask() == "rot"
        server.kill_engine()
        wait_for(server.is_ready)
        assert ask() == "rot"

        hold_a_reload()
        children = server.children()
        server.process.terminate()
        assert (server.process.wait(60), all(map(is_gone, children))) == (0, True)
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_watch_follows_a_swapped_link_and_waits_for_a_slow_copy(volume, tmp_path):
    with serving(tmp_path, *volume.flags, "--providers", "cpu", "--watch") as server:
        volume.swap("german")
        wait_for(lambda: reload_status(server)["succeeded"] == 1)
        assert top_label(server.predict(RED_PHOTO)) == "rot"

        with (tmp_path / "labels.txt").open("w") as labels:
            for label in ("bleu", "rouge", "vert"):
                print(label, file=labels, flush=True)
                time.sleep(0.6)
        error = wait_for(lambda: reload_status(server)["error"])
        assert (error["code"], top_label(server.predict(RED_PHOTO))) == ("incomplete_model", "rot")
        (tmp_path / "model.onnx").touch()
        wait_for(lambda: reload_status(server)["succeeded"] == 2)
        assert (top_label(server.predict(RED_PHOTO)), server.metric("reloads_total")) == ("rouge", 3)

        # The engine cannot start again from a file that has been replaced, but the reload is on its way.
        volume.swap("english")
        server.engine.kill()
        wait_for(lambda: reload_status(server)["succeeded"] == 3)
        assert top_label(server.predict(RED_PHOTO)) == "red"


@pytest.mark.slow
@pytest.mark.parametrize("order", [["labels.txt", "model.onnx"], ["model.onnx", "labels.txt"]])
def test_a_folder_that_is_copied_file_by_file_is_never_served_half_copied(volume, tmp_path, order):
    shutil.copytree(tmp_path / "english", folder := tmp_path / "live")
    with serving(tmp_path, "-m", folder, "--providers", "cpu", "--watch") as server:
        with under_load(server, clients=1, pause=0.1) as answers:
            for name in order:
                shutil.copyfile(tmp_path / "german" / name, folder / name)
                time.sleep(5)
            wait_for(lambda: reload_status(server)["succeeded"])
            (folder / "labels.txt").unlink()
            assert "labels.txt is gone" in wait_for(lambda: reload_status(server)["error"])["message"]
        assert {label for label, _ in answers} == {"red", "rot"}


def check_that_it_waits_for(last_file, folder, server, saying):
    wait_for(lambda: server.metric("reloads_total"), 90)
    assert top_label(server.predict(RED_PHOTO)) == "red"
    assert saying in wait_for(lambda: reload_status(server)["error"])["message"]
    shutil.copyfile(last_file, folder / last_file.name)
    wait_for(lambda: reload_status(server)["succeeded"], 90)
    assert top_label(server.predict(RED_PHOTO)) == "rot"


def put_scores_in_a_map(model, labels):
    names = {"domain": "ai.onnx.ml", "classlabels_strings": list(labels)}
    model.graph.node.append(helper.make_node("ZipMap", ["logits"], ["scores"], **names))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    model.graph.output[0].CopyFrom(map_output("scores"))


def put_names_in_metadata(model, labels):
    helper.set_model_props(model, {"names": str(labels)})


def put_names_in_a_card(model, labels):
    helper.set_model_props(model, {CARD_KEY: Card(output_labels={"logits": labels}).to_text()})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arrival", "name_classes"),
    [
        ("while_warming_up", put_names_in_metadata),
        ("while_serving", put_names_in_metadata),
        ("while_serving", put_scores_in_a_map),
        ("while_serving", put_names_in_a_card),
    ],
)
def test_weights_that_name_other_classes_wait_for_their_labels_however_late(volume, tmp_path, arrival, name_classes):
    for version, (labels, _) in VERSIONS.items():
        model = onnx.load(path := tmp_path / version / "model.onnx")
        name_classes(model, labels)
        onnx.save(model, path)
    shutil.copytree(tmp_path / "english", folder := tmp_path / "live")
    if is_early := arrival == "while_warming_up":
        (tmp_path / "hold-run").touch()
    arguments = ["-m", folder, "--providers", "gpu", "--watch"]
    if name_classes is put_names_in_a_card:  # A card's names for one output outrank a bare labels.txt.
        arguments += ["--labels", folder / "labels.txt"]
    with serving(tmp_path, *arguments, env=patched(tmp_path, FAKE_GPU), ready=not is_early) as server:
        if is_early:
            wait_for((tmp_path / "held").exists)
        shutil.copyfile(tmp_path / "german" / "model.onnx", folder / "model.onnx")
        (tmp_path / "hold-run").unlink(missing_ok=True)
        wait_for(server.is_ready)
        check_that_it_waits_for(tmp_path / "german" / "labels.txt", folder, server, saying="name other classes")


@pytest.mark.slow
@pytest.mark.parametrize("watch", ["--watch", "--no-watch"])
def test_a_model_that_is_replaced_while_another_starts_never_answers_under_its_old_labels(volume, tmp_path, watch):
    write_colour_model(tmp_path / "first.onnx")
    tables = "[[models]]\nmodel = 'first.onnx'\n[[models]]\nname = 'second'\nmodel = '..data'\n"
    (tmp_path / "two.toml").write_text(tables)
    # A cached copy of the old weights would hide the fault.
    env = patched(tmp_path, FAKE_GPU) | {"CLASSIFY_CACHE_DIR": str(tmp_path / "cache")}
    (tmp_path / "hold-run").touch()
    arguments = ["--config", "two.toml", "--providers", "gpu", watch]
    with serving(tmp_path, *arguments, env=env, ready=False) as server:
        wait_for((tmp_path / "held").exists)
        volume.swap("german")
        (tmp_path / "hold-run").unlink()
        if watch == "--watch":
            wait_for(server.is_ready)
            assert top_label(server.predict(RED_PHOTO, model="second")) == "rot"
        else:
            wait_for(lambda: "ready on" in server.log or server.process.poll())
            assert (server.process.poll(), "has changed since it was loaded" in server.log) == (2, True)


@pytest.mark.slow
def test_external_weights_that_are_replaced_while_warming_up_are_taken_up(volume, tmp_path):
    for version in VERSIONS:
        path = tmp_path / version / "model.onnx"
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.data", size_threshold=0)
    shutil.copytree(tmp_path / "english", folder := tmp_path / "live")
    (tmp_path / "hold-run").touch()
    arguments = ["-m", folder / "model.onnx", "--providers", "gpu", "--watch"]
    with serving(tmp_path, *arguments, env=patched(tmp_path, FAKE_GPU), ready=False) as server:
        wait_for((tmp_path / "held").exists)
        for name in ("labels.txt", "model.onnx", "weights.data"):
            shutil.copyfile(tmp_path / "german" / name, folder / name)
        (tmp_path / "hold-run").unlink()
        wait_for(lambda: server.metric("reloads_total"), 90)
        assert reload_status(server)["error"] is None
        assert top_label(server.predict(RED_PHOTO)) == "rot"


@pytest.mark.slow
def test_a_model_that_runs_from_a_mended_copy_waits_for_its_own_external_weights(volume, tmp_path):
    for version in VERSIONS:
        model = onnx.load(path := tmp_path / version / "model.onnx")
        put_scores_in_a_map(model, "abc")
        onnx.save(model, path, save_as_external_data=True, location="weights.data", size_threshold=0)
    shutil.copytree(tmp_path / "english", folder := tmp_path / "live")
    with serving(tmp_path, "-m", folder / "model.onnx", "--providers", "cpu", "--watch") as server:
        for name in ("labels.txt", "model.onnx"):
            shutil.copyfile(tmp_path / "german" / name, folder / name)
        check_that_it_waits_for(tmp_path / "german" / "weights.data", folder, server, saying="weights.data has not")


def test_every_http_process_knows_of_a_reload_that_the_metrics_have_counted(volume, tmp_path):
    (config := tmp_path / "server.toml").write_text("model = 'model.onnx'\n")
    with serving(tmp_path, "--config", config, "--providers", "cpu", "--workers", 2) as server, ExitStack() as stack:
        clients = {}
        while len(clients) < 2:
            client = stack.enter_context(httpx.Client(base_url=server.url, verify=False, trust_env=False, timeout=60))
            clients[client.get("/health/live").headers["x-request-id"].partition("-")[0]] = client
        for turn in range(5):
            config.write_text(f"wrong{turn} = 1\n")
            status = reload(server)
            assert f"wrong{turn}" in status["error"]["message"]
            assert [client.get("/models").json()["reload"] for client in clients.values()] == [status] * 2


@pytest.mark.slow
def test_an_emptied_config_changes_nothing_and_a_replaced_key_stops_working(volume, tmp_path):
    def status(key):
        return server.client.post("/predict", content=RED_PHOTO, headers={"authorization": f"Bearer {key}"}).status_code

    (config := tmp_path / "server.toml").write_text("model = 'model.onnx'\n[server]\napi_key = 'old'\n")
    with serving(tmp_path, "--config", config, "--providers", "cpu", "--watch") as server:
        config.write_text("")
        wait_for(lambda: "sets nothing" in server.log)
        assert (status("old"), status("other")) == (200, 401)
        config.write_text("model = 'model.onnx'\n[server]\napi_key = 'new'\n")
        wait_for(lambda: "reloaded" in server.log)
        assert (status("old"), status("new")) == (401, 200)
        config.write_text("model = 'model.onnx'\n")
        wait_for(lambda: server.log.count("reloaded") == 2)
        assert (status("other"), status("new"), "need a restart: api_key" in server.log) == (401, 200, True)
