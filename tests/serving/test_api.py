import base64
import gzip
import io
import json
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from onnx_classify.serving.metrics import MOST_LABELS, Tally

from ..support import BLUE, GREEN, RED, ROOT, SAMPLE, as_flags, run_classify, solid_image
from .servers import YELLOW, error_of, serving, status_of, top_label, wait_for

CUT_SHORT = SAMPLE.read_bytes()[:9000]
GREEN_BASE64 = base64.b64encode(solid_image(GREEN)).decode()


@pytest.mark.parametrize(
    "request_options",
    [
        {"content": solid_image(GREEN)},
        {"content": solid_image(GREEN, format="PNG"), "headers": {"content-type": "application/json"}},
        {"content": iter([solid_image(GREEN)[:100], solid_image(GREEN)[100:]])},
        {"content": gzip.compress(solid_image(GREEN)), "headers": {"content-encoding": "gzip"}},
        {"files": {"anything": ("g.jpg", solid_image(GREEN))}},
        {"json": {"image": GREEN_BASE64}},
        {"json": {"images": [f"data:image/jpeg;base64,{GREEN_BASE64}"]}},
    ],
    ids=["raw", "mislabelled", "chunked", "gzip", "multipart", "json", "data-uri"],
)
def test_every_kind_of_body_is_classified(server, request_options):
    assert top_label(server.client.post("/predict", **request_options)) == "green"


def test_a_file_of_which_one_frame_is_read_says_how_many_it_has(server):
    first, *others = (Image.new("RGB", (16, 16), colour) for colour in (RED, GREEN, BLUE))
    files = [("still", solid_image(RED, format="GIF")), ("jpeg", solid_image(RED))]
    for format in ("GIF", "TIFF", "PNG", "WEBP", "AVIF"):
        first.save(file := io.BytesIO(), format, save_all=True, append_images=others)
        files.append((format, file.getvalue()))
    results = server.client.post("/predict", files=files).json()["results"]
    assert [each.get("frames") for each in results] == [None, None, 3, 3, 3, 3, 3]


def test_an_offer_of_http2_as_java_makes_it_does_not_lose_the_body(server):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABk"}
    for content in (solid_image(GREEN), iter([solid_image(GREEN)])):
        assert top_label(server.client.post("/predict?top_k=1", content=content, headers=offer)) == "green"


def test_the_result_is_the_one_that_the_command_line_gives(server, models):
    printed = run_classify("--config", models / "config.toml", "--json", "--logits", "-k", 2, SAMPLE).stdout
    response = server.client.put("/predict?top_k=2&logits=true", files={"file": (str(SAMPLE), SAMPLE.read_bytes())})
    assert response.json() == {"results": [json.loads(printed)]}
    assert re.findall(r"(\w+);dur=", response.headers["server-timing"]) == [
        "upload",
        "queue",
        "decode",
        "inference",
        "total",
    ]


def test_bad_images_keep_their_places_and_match_the_published_schema(server):
    named = {"röd.jpg": solid_image(RED), "notes.txt": b"notes", "cut.jpg": CUT_SHORT, "b.jpg": solid_image(BLUE)}
    response = server.client.post("/predict", files=[("f", upload) for upload in named.items()])
    results = response.json()["results"]
    assert [result["source"] for result in results] == list(named)
    assert (top_label(response, 0), top_label(response, 3)) == ("red", "blue")
    assert [result["error"]["code"] for result in results[1:3]] == ["unsupported_format", "corrupt_image"]
    schemas = server.client.get("/openapi.json").json()["components"]["schemas"]
    assert all(result.keys() <= schemas["Result"]["properties"].keys() for result in results)
    assert list(results[0]["predictions"][0]) == schemas["Prediction"]["required"]
    assert list(results[1]["error"]) == schemas["Fault"]["required"]


@pytest.mark.parametrize(
    ("query", "request_options", "expected"),
    [
        ("", {}, (400, "bad_request")),
        ("", {"json": {"image": "photo.jpg"}}, (400, "bad_request")),
        ("top_k=0", {"content": solid_image(RED)}, (400, "bad_request")),
        ("input.x=1", {"content": solid_image(RED)}, (400, "bad_request")),
        ("", {"content": b"not gzip", "headers": {"content-encoding": "gzip"}}, (400, "bad_request")),
        ("model=absent", {"content": solid_image(RED)}, (404, "unknown_model")),
        ("", {"json": {"images": [GREEN_BASE64] * 201}}, (413, "too_large")),
        ("", {"files": {"f": ("empty.jpg", b"")}}, (415, "unsupported_format")),
        ("", {"files": [("f", ("a", CUT_SHORT)), ("f", ("b", b"text"))]}, (422, "corrupt_image")),
        ("model=moody", {"content": solid_image(YELLOW, format="PNG")}, (500, "inference_failed")),
    ],
)
def test_with_no_good_image_the_status_is_the_first_faults(server, query, request_options, expected):
    response = server.client.post(f"/predict?{query}", **request_options)
    assert error_of(response) == expected
    assert "server-timing" in response.headers


def test_unknown_routes_and_methods_get_our_error_shape(server):
    assert error_of(server.client.get("/nothing")) == (404, "not_found")
    assert error_of(server.client.get("/predict")) == (405, "method_not_allowed")


def test_top_k_is_clamped_to_the_classes(server):
    assert len(server.predict(solid_image(RED), top_k=10**30).json()["results"][0]["predictions"]) == 3


def test_concurrent_requests_keep_their_own_images_and_inputs_among_bad_files(server):
    def ask(number):
        image = CUT_SHORT if number % 10 == 0 else solid_image((number, 0, 0), format="PNG")
        return server.predict(image, model="shifted", logits="true", **{"input.shift": number % 7})

    with ThreadPoolExecutor(24) as pool:
        for number, response in enumerate(pool.map(ask, range(200))):
            if number % 10 == 0:
                assert error_of(response) == (422, "corrupt_image")
            else:
                expected = [number / 255 + number % 7, number % 7, number % 7]
                assert response.json()["results"][0]["logits"] == pytest.approx(expected, abs=1e-4)


def test_a_missing_further_input_is_named(server):
    assert "?input.shift=" in server.predict(solid_image(RED), model="shifted").json()["error"]["message"]


def test_large_images_wait_for_room_in_shared_memory_or_go_round_it(colour_model, tmp_path):
    colours = {"red": RED, "green": GREEN, "blue": BLUE}
    images = [solid_image(colour, (1700, 1700), "BMP") for colour in colours.values()] * 4
    images.insert(6, solid_image(RED, (3400, 3400), "BMP"))
    expected = [*colours, *colours, "red", *colours, *colours]
    with serving(tmp_path, *as_flags(colour_model), env={"CLASSIFY_MAX_BYTES": "200000000"}) as server:
        response = server.client.post("/predict", files=[("f", ("large.bmp", image)) for image in images])
    assert [top_label(response, index) for index in range(len(images))] == expected


def test_models_says_what_runs_where(server):
    models = server.client.get("/models").json()["models"]
    assert [(model["name"], model["default"]) for model in models[:2]] == [("colour", True), ("twins", False)]
    shifted = models[2]
    assert [tensor["name"] for tensor in shifted["inputs"] + shifted["outputs"]] == ["input", "shift", "logits"]
    ladder = ["tensorrt", "cuda", "cpu"]
    assert list(shifted["passed_over"]) == ladder[: ladder.index(shifted["provider"])]
    assert list(shifted["gains"]) == ["batching", "gpu_decoding", "fp16", "fused", "cuda_graphs"]
    assert shifted["gains"]["batching"] == {"used": True, "why_not": None}
    assert all(gain["used"] or gain["why_not"] for gain in shifted["replicas"][0]["gains"].values())
    assert (shifted["precision"], shifted["recipe"]["size"], len(shifted["content_hash"])) == ("fp32", [32, 32], 64)


def test_metrics_are_summed_over_the_processes(server):
    def counts():
        return [
            server.metric("requests_total", route="/predict", status="200"),
            server.metric("images_total", model="twins", outcome="ok"),
            server.metric("batch_size_sum", model="twins"),
            server.metric("stage_seconds_bucket", stage="decode", le="+Inf"),
        ]

    before = counts()
    for _ in range(20):
        server.client.post("/predict?model=twins", content=solid_image(RED), headers={"connection": "close"})
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [20] * 4
    assert server.metric("provider", model="twins") >= 1


def test_a_request_id_is_echoed_only_if_it_is_harmless(server):
    def echoed(given):
        return server.client.get("/health/live", headers={"x-request-id": given}).headers["x-request-id"]

    assert echoed("trace-17") == "trace-17"
    assert re.fullmatch(r"[0-9a-f-]+", echoed('"><script>'))


def test_the_openapi_document_offers_an_upload_and_resolves(server):
    document = server.client.get("/openapi.json").json()
    content = document["paths"]["/predict"]["post"]["requestBody"]["content"]
    assert content["multipart/form-data"]["schema"]["properties"]["file"]["items"]["format"] == "binary"
    assert set(re.findall(r"#/components/schemas/([\w-]+)", str(document))) <= set(document["components"]["schemas"])
    assert "HTTPValidationError" not in str(document)


@pytest.mark.parametrize("app", [["onnx_classify.api:app"], ["--app-dir", str(ROOT), "app.api:app"]])
def test_plain_uvicorn_serves_with_the_engine_in_its_own_process(colour_model, tmp_path, app):
    env = {"CLASSIFY_MODEL": colour_model["model"], "CLASSIFY_LABELS": colour_model["labels"]}
    with serving(tmp_path, command=[sys.executable, "-m", "uvicorn", *app], env=env) as server:
        assert top_label(server.predict(solid_image(BLUE))) == "blue"
        assert server.metric("batch_size_sum") == 1
        assert not server.children()
        server.process.terminate()
        wait_for(lambda: server.process.poll() is not None)
        assert "Application shutdown complete" in server.log
        assert "Traceback" not in server.log


def test_labels_and_the_models_hash_can_be_read(server):
    assert server.client.get("/models/colour/labels").json() == {"labels": ["red", "green", "blue"]}
    assert error_of(server.client.get("/models/absent/labels")) == (404, "unknown_model")
    described = server.client.get("/models").json()["models"][0]
    assert server.predict(solid_image(RED)).headers["x-model-hash"] == described["content_hash"]


def test_a_request_of_bad_images_alone_has_its_error_and_each_ones_result(server):
    response = server.client.post(
        "/predict", files=[("a", ("a.txt", b"text")), ("b", ("b.jpg", solid_image(RED)[:300]))]
    )
    assert error_of(response) == (415, "unsupported_format")
    assert [each["error"]["code"] for each in response.json()["results"]] == ["unsupported_format", "corrupt_image"]


def test_metrics_tell_what_each_model_predicts(server):
    def counts():
        names = [
            ("predictions_total", {"label": "red"}),
            ("top_score_count", {}),
            ("requests_total", {"status": "200"}),
        ]
        names.append(("stage_seconds_count", {"stage": "decode"}))
        return [server.metric(name, model="raw", **labels) for name, labels in names]

    before = counts()
    server.predict(solid_image(RED), model="raw")
    assert counts() == [count + 1 for count in before]
    assert server.metric("build_info") == 1


def test_the_labels_that_are_counted_are_bounded():
    tally = Tally()
    tally.add({("predictions", "m", str(number)): 1 for number in range(3 * MOST_LABELS)})
    assert (len(tally), sum(tally.values())) == (MOST_LABELS + 1, 3 * MOST_LABELS)


@pytest.mark.parametrize("path", ["/predict", "/hf/colour", "/v2/models/colour/infer"])
@pytest.mark.parametrize("part", [b"[" * 300 + b"]" * 300, b'{"a":' * 100 + b"0" + b"}" * 100, b"0"], ids=len)
def test_json_of_millions_of_parts_is_refused_before_it_is_parsed(server, path, part):
    response = server.client.post(
        path, content=b'{"inputs":[' + (part + b",") * (6_000_000 // (len(part) + 1)) + b"0]}"
    )
    assert (response.status_code, "the body has over" in response.text) == (400, True)


@pytest.mark.parametrize("size", [70_000, 20_000_000])
def test_huge_headers_are_refused(server, size):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(b"GET /health/live HTTP/1.1\r\nHost: test\r\nPadding: %s\r\n\r\n" % (b"x" * size))
        assert status_of(connection) == 431
