import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from ..serving.servers import WHITE, error_of, is_gone, serving, status_of, top_label, wait_for
from ..support import BLUE, GREEN, RED, ROOT, run_classify, solid_image, write_colour_model

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the supervisor needs POSIX")

# This host has one working provider, so the CPU poses as a second.
POSING_PROVIDER = """
import sys
if "engine" in sys.orig_argv:
    import onnxruntime

    class Session(onnxruntime.InferenceSession):
        def __init__(self, path, options, providers, **more):
            super().__init__(path, options, providers=["CPUExecutionProvider"], **more)

        def get_providers(self):
            return ["XnnpackExecutionProvider", "CPUExecutionProvider"]

        def get_provider_graph_assignment_info(self):
            return []

    real = onnxruntime.get_available_providers()
    onnxruntime.InferenceSession = Session
    onnxruntime.get_available_providers = lambda: ["XnnpackExecutionProvider", *real]
"""
# A file in the server's folder makes the posing provider fail with the model called moody.
FAILING_PROVIDER = f"""{POSING_PROVIDER}
    import os, time

    class FailingSession(Session):
        def __init__(self, path, options, providers, **more):
            self.fails = "moody" in str(path) and "Xnnpack" in str(providers)
            if self.fails and os.path.exists("crash-at-load"):
                os.abort()
            if os.path.exists("break"):
                time.sleep(3)
            super().__init__(path, options, providers, **more)

        def run(self, *arguments, **options):
            if self.fails and os.path.exists("crash"):
                os.remove("crash")
                os.abort()
            if self.fails and os.path.exists("break"):
                raise RuntimeError("the device is lost")
            return super().run(*arguments, **options)

    onnxruntime.InferenceSession = FailingSession
"""
TWO_GPUS = """
import sys
if "loader" in sys.orig_argv:
    from onnx_classify.backends.ort.nvidia import NvidiaBackend
    NvidiaBackend.device_count = lambda self: 2
"""


def patched(folder, code):
    """The environment in which every Python process runs `code` first."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}


@pytest.fixture
def start(models, tmp_path):
    def start(model, *arguments, providers="cpu", **options):
        flags = ["-m", models / f"{model}.onnx", "--labels", models / "labels.txt", "--providers", providers]
        return serving(tmp_path, *flags, *arguments, **options)

    return start


@pytest.mark.slow
def test_requests_in_flight_survive_a_killed_engine_and_then_a_frozen_one(start):
    colours = {"red": RED, "green": GREEN, "blue": BLUE}
    with start("colour", env={"CLASSIFY_INFERENCE_TIMEOUT_SECONDS": "3"}) as server, ThreadPoolExecutor(6) as pool:
        server.engine.suspend()
        asked = {name: pool.submit(server.predict, solid_image(colour)) for name, colour in colours.items()}
        wait_for(lambda: server.metric("queued_images") == 3)
        server.kill_engine()
        assert error_of(server.client.get("/health/ready")) == (503, "unavailable")
        assert server.client.get("/health/live").status_code == 200
        assert "retry-after" in server.predict(solid_image(RED)).headers
        assert [top_label(future.result()) for future in asked.values()] == list(colours)

        server.engine.suspend()
        assert top_label(server.predict(solid_image(RED))) == "red"
        assert "was frozen" in server.log


@pytest.mark.slow
def test_an_image_that_hangs_the_engine_is_found_out_even_if_its_client_leaves(start):
    poison = solid_image(WHITE, format="PNG")
    with start("moody", env={"CLASSIFY_INFERENCE_TIMEOUT_SECONDS": "1.5"}) as server:
        with server.open_request(poison):
            wait_for(lambda: server.metric("queued_images") == 1)
        assert top_label(server.predict(solid_image(GREEN))) == "green"
        wait_for(lambda: "now refused" in server.log and server.is_ready())
        assert error_of(server.predict(poison)) == (500, "inference_failed")
        mixed = server.client.post("/predict", files=[("f", ("a", poison)), ("f", ("b", solid_image(BLUE)))])
        assert top_label(mixed, 1) == "blue"
        assert server.metric("restarts_total") == 2


@pytest.mark.slow
def test_an_engine_that_keeps_aborting_steps_down_and_at_last_the_server_exits(start, tmp_path):
    with start("colour", providers="xnnpack,cpu", env=patched(tmp_path, POSING_PROVIDER)) as server:
        for _ in range(3):
            assert server.predict(solid_image(RED)).json()["results"][0]["provider"] == "xnnpack"
            server.kill_engine(signal.SIGABRT)
            wait_for(server.is_ready)
        assert server.predict(solid_image(RED)).json()["results"][0]["provider"] == "cpu"
        assert "signal 6" in server.client.get("/models").json()["models"][0]["passed_over"]["xnnpack"]
        assert (server.metric("step_downs_total"), server.metric("provider", provider="cpu")) == (1, 1)

        def kill_engines_until_it_exits():
            for engine in server.children("engine"):
                engine.kill()
            return server.process.poll() is not None

        children = server.children()
        wait_for(kill_engines_until_it_exits)
        assert (server.process.returncode, "no provider is left" in server.log) == (2, True)
        assert all(map(is_gone, children))


@pytest.mark.parametrize("when", ["crash", "crash-at-load"])
@pytest.mark.slow
def test_one_models_crashes_leave_the_other_on_its_provider(models, tmp_path, when):
    tables = [f"[[models]]\nmodel = '{models / name}.onnx'\n" for name in ("colour", "moody")]
    (tmp_path / "two.toml").write_text("providers = ['xnnpack', 'cpu']\n" + "".join(tables))
    if when == "crash-at-load":
        (tmp_path / when).touch()
    with serving(tmp_path, "--config", "two.toml", env=patched(tmp_path, FAILING_PROVIDER)) as server:
        while server.metric("restarts_total") < 3:
            (tmp_path / "crash").touch()
            assert top_label(server.predict(solid_image(RED), model="moody")) == "0"
        assert [model["provider"] for model in server.client.get("/models").json()["models"]] == ["xnnpack", "cpu"]


@pytest.mark.slow
def test_a_slow_move_to_the_next_provider_is_not_taken_for_a_hang(start, tmp_path):
    env = {**patched(tmp_path, FAILING_PROVIDER), "CLASSIFY_INFERENCE_TIMEOUT_SECONDS": "1.5"}
    with start("moody", providers="xnnpack,cpu", env=env) as server:
        (tmp_path / "break").touch()
        assert server.predict(solid_image(RED)).json()["results"][0]["provider"] == "cpu"
        assert server.metric("restarts_total") == 0


def test_a_new_engine_does_not_pass_off_a_replaced_file_as_the_old_model(tmp_path):
    model = write_colour_model(tmp_path / "model.onnx")
    with serving(tmp_path, "-m", model, env={"CLASSIFY_LOG_FORMAT": "json"}) as server:
        write_colour_model(model, gain=-10)
        server.engine.kill()
        assert server.process.wait(60) == 2
        last = json.loads(server.log.splitlines()[-1])
        assert (last["level"], "has changed since it was loaded" in last["message"]) == ("error", True)


def test_with_two_engines_one_serves_while_the_other_is_down(start, tmp_path):
    with start("colour", providers="cpu,cuda", env=patched(tmp_path, TWO_GPUS)) as server:
        wait_for(lambda: server.metric("provider") == 2)
        first, _ = server.children("engine")
        first.kill()
        wait_for(lambda: server.metric("restarts_total") == 1)
        assert top_label(server.predict(solid_image(RED))) == "red"
        wait_for(lambda: len(server.client.get("/models").json()["models"][0]["replicas"]) == 2)


def test_a_dead_http_process_is_replaced_and_children_die_with_the_parent(start):
    with start("colour", "--workers", 1) as server:
        server.predict(solid_image(RED))
        assert server.metric("images_total") == 1
        with server.open_request(b"unfinished", length=100):
            wait_for(lambda: server.metric("queued_bytes") == 10)
            [worker] = server.children("http")
            worker.kill()
            wait_for(lambda: "replacing it" in server.log)
        assert top_label(server.predict(solid_image(RED))) == "red"
        after = [server.metric(name) for name in ("images_total", "restarts_total", "queued_bytes")]
        assert after == [2, 1, 0]

        children = server.children()
        server.engine.suspend()
        server.process.kill()
        wait_for(lambda: all(map(is_gone, children)))


@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["parent", "group"])
def test_sigterm_answers_what_was_accepted_and_leaves_nothing(start, tmp_path, kill):
    (temporary := tmp_path / "temporary").mkdir()
    image = solid_image(RED)
    with start("slow", "--workers", 2, env={"TMPDIR": str(temporary)}) as server:
        uploading = server.open_request(image[:10], length=len(image))
        wait_for(lambda: server.metric("queued_bytes") == 10)
        accepted = [server.open_request(image) for _ in range(10)]
        # In the other order, an image that is answered between the two readings would count twice.
        wait_for(lambda: server.metric("images_total") + server.metric("queued_images") >= 10)
        children = server.children()
        kill(server.process.pid, signal.SIGTERM)
        wait_for(lambda: not server.is_ready())
        assert error_of(server.predict(image)) == (503, "unavailable")
        uploading.sendall(image[10:])
        assert [status_of(connection) for connection in (*accepted, uploading)] == [200] * 11
        assert server.process.wait(60) == 0
        assert all(map(is_gone, children))
        assert not list(temporary.iterdir())
        assert "Traceback" not in server.log


def test_ctrl_c_while_loading_ends_quietly(start):
    with start("colour", ready=False) as server:
        os.killpg(server.process.pid, signal.SIGINT)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


def test_connections_are_spread_over_the_http_processes(server):
    clients = [httpx.Client(base_url=server.url, verify=False, trust_env=False) for _ in range(40)]
    prefixes = [client.get("/health/live").headers["x-request-id"].partition("-")[0] for client in clients]
    for client in clients:
        client.close()
    assert len(set(prefixes)) == 2


def test_a_second_server_on_the_same_port_is_refused(server, colour_model):
    finished = run_classify("serve", "-m", colour_model["model"], "--port", server.port, "--workers", 2, timeout=60)
    assert (finished.returncode, "it is in use" in finished.stderr) == (2, True)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('model = "absent.onnx"', "absent.onnx"),
        ('model = "{model}"\nproviders = ["cann"]', "cann"),
        ('[[models]]\nmodel = "{model}"\n[[models]]\nmodel = "{model}"', "two models are called 'colour'"),
        ('[server]\ntls_certificate = "absent.pem"', "cannot use tls_certificate"),
        ('[server]\napi_key = " "', "would leave the server open"),
    ],
    ids=["model", "provider", "names", "tls", "key"],
)
def test_a_server_that_cannot_start_says_why(colour_model, tmp_path, config, message):
    (tmp_path / "config.toml").write_text(config.format(**colour_model))
    finished = run_classify("serve", "--config", tmp_path / "config.toml", "--port", 0, timeout=60)
    assert (finished.returncode, finished.stdout) == (2, "")
    assert message in finished.stderr.splitlines()[-1]
    assert "Traceback" not in finished.stderr
