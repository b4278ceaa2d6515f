"""One server with everything switched on: a key, TLS, CORS and JSON logs."""

import json
import re
import ssl

import pytest

from ...support import RED, as_flags, solid_image
from ..servers import error_of, make_certificate, serving, top_label, wait_for

KEY = "open-sesame"
WITH_KEY = {"authorization": f"Bearer {KEY}"}
ORIGIN = "https://photos.example"


@pytest.fixture(scope="module")
def guarded(colour_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    make_certificate(folder)
    env = {
        "CLASSIFY_API_KEY": KEY,
        "CLASSIFY_TLS_CERTIFICATE": "certificate.pem",
        "CLASSIFY_TLS_KEY": "key.pem",
        "CLASSIFY_CORS_ORIGINS": ORIGIN,
        "CLASSIFY_LOG_FORMAT": "json",
    }
    trust = ssl.create_default_context(cafile=folder / "certificate.pem")
    with serving(folder, *as_flags(colour_model), env=env, verify=trust) as server:
        yield server


def test_the_key_opens_predict_over_tls(guarded):
    assert guarded.url.startswith("https://")
    assert top_label(guarded.client.post("/predict", content=solid_image(RED), headers=WITH_KEY)) == "red"
    for wrong in ("", KEY, f"Basic {KEY}", f"Bearer {KEY}x", "Bearer s\xe9same"):
        response = guarded.client.post("/predict", content=b"x", headers={"authorization": wrong.encode()})
        assert (error_of(response), response.headers["www-authenticate"]) == ((401, "unauthorized"), "Bearer")


def test_only_health_routes_and_pages_are_open(guarded):
    routes = guarded.client.get("/openapi.json").json()["paths"]
    open_routes = {
        path
        for path, methods in routes.items()
        for method in methods
        if guarded.client.request(method, path.format(name="colour")).status_code != 401
    }
    assert open_routes == {"/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready", "/ping"}
    assert [guarded.client.get(page).status_code for page in ("/", "/page.js", "/page.css", "/docs")] == [200] * 4


def test_http_processes_classify_without_a_runtime_or_numpy(guarded):
    assert top_label(guarded.client.post("/predict?logits=true", content=solid_image(RED), headers=WITH_KEY)) == "red"
    loaded = [part.path for process in guarded.children("http") for part in process.memory_maps()]
    assert any("httptools" in path for path in loaded)
    assert not [path for path in loaded if re.search("onnxruntime|libcuda|cv2|numpy", path)]


def test_the_key_is_on_no_command_line(guarded):
    assert not [child for child in guarded.children() if KEY in " ".join(child.cmdline())]


def test_cors_admits_only_the_listed_origin(guarded, server):
    def preflight(server, origin):
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        response = server.client.options("/predict", headers={"origin": origin, **asking})
        return response.headers.get("access-control-allow-origin")

    assert preflight(guarded, ORIGIN) == ORIGIN
    assert preflight(guarded, "https://other.example") is None
    assert preflight(server, ORIGIN) is None
    assert guarded.client.post("/predict", headers={"origin": ORIGIN}).headers["access-control-allow-origin"] == ORIGIN


def test_json_logs_have_request_ids_and_no_secrets(guarded):
    guarded.client.post("/hf/colour", content=b"private bytes", headers={"authorization": "Bearer hf_token"})
    guarded.client.post("/predict", content=b"private bytes", headers={**WITH_KEY, "x-request-id": "mine"})
    wait_for(lambda: "mine" in guarded.log)
    [line] = [line for line in map(json.loads, guarded.log.splitlines()) if line.get("request_id") == "mine"]
    assert (line["path"], line["status"]) == ("/predict", 415)
    assert not [secret for secret in (KEY, "hf_token", "private bytes") if secret in guarded.log]
