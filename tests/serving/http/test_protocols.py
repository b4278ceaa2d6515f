"""Other servers' real clients, unchanged."""

import base64
import json
import subprocess

import numpy as np
import pytest
import tritonclient.http as triton
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from tritonclient.utils import InferenceServerException

from ...support import BLUE, GREEN, RED, solid_image

PURE_RED, PURE_BLUE = solid_image((255, 0, 0), format="PNG"), solid_image((0, 0, 255), format="PNG")


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def tensor(name, array, datatype, binary=True):
    return triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array, binary)


def images(*files, shape=(-1,), binary=True):
    return tensor("image", np.array(files, object).reshape(shape), "BYTES", binary)


def test_triton_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("colour", "1")
    assert not client.is_model_ready("absent")
    assert "classification" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("shifted")
    assert [tuple(entry.values()) for entry in metadata["inputs"] + metadata["outputs"]] == [
        ("image", "BYTES", [-1, 1]),
        ("shift", "FP32", [-1, 1]),
        ("input", "FP32", [-1, 3, 32, 32]),
        ("logits", "FP32", [-1, 3]),
    ]
    assert client.get_model_config("colour", "1")["output"] == [
        {"name": "logits", "data_type": "TYPE_FP32", "dims": [3]}
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model_version": "1", "request_compression_algorithm": "gzip"},
        {"request_compression_algorithm": "deflate", "response_compression_algorithm": "gzip"},
        {"outputs": [triton.InferRequestedOutput("logits", binary_data=False)]},
    ],
)
def test_triton_infer_gives_raw_outputs(client, options):
    result = client.infer("colour", [images(PURE_RED, PURE_BLUE, shape=(2, 1))], request_id="7", **options)
    np.testing.assert_allclose(result.as_numpy("logits"), [[10, 0, 0], [0, 0, 10]], atol=1e-4)
    assert result.get_response()["id"] == "7"


@pytest.mark.parametrize("binary", [True, False])
def test_triton_classification_and_a_further_input_for_each_image(client, binary):
    files = (PURE_RED, PURE_BLUE) if binary else map(base64.b64encode, (PURE_RED, PURE_BLUE))
    inputs = [images(*files, binary=binary), tensor("shift", np.float32([[1], [5]]), "FP32", binary)]
    result = client.infer("shifted", inputs, outputs=[triton.InferRequestedOutput("logits", binary, class_count=2)])
    assert result.as_numpy("logits").astype(str).tolist() == [
        ["2.000000:0:red", "1.000000:1:green"],
        ["6.000000:2:blue", "5.000000:0:red"],
    ]


@pytest.mark.parametrize(
    ("inputs", "status", "message"),
    [
        ([tensor("input", np.zeros((1, 32, 32, 3), np.float32), "FP32")], "400", r"shaped \[N, 3, 32, 32\]"),
        ([tensor("input", np.zeros((1, 3, 32, 32)), "FP64")], "400", "as the FP32 input"),
        ([tensor("input", np.full((1, 3, 32, 32), np.nan, np.float32), "FP32")], "400", "NaN"),
        ([tensor("data", np.zeros((1, 3, 32, 32), np.float32), "FP32")], "400", "send the image file's bytes"),
        ([images(PURE_RED, b"text")], "415", "image 2 of 2"),
        ([images(*[PURE_RED] * 201)], "413", "max_images"),
    ],
)
def test_triton_errors_reach_the_client(client, inputs, status, message):
    with pytest.raises(InferenceServerException, match=message) as caught:
        client.infer("colour", inputs)
    assert caught.value.status() == status


@pytest.mark.parametrize("binary", [True, False])
def test_a_client_configures_itself_and_sends_preprocessed_tensors(client, binary):
    [described], config = (
        client.get_model_metadata("colour", "tensor")["inputs"],
        client.get_model_config("colour", "tensor"),
    )
    assert (config["input"][0]["format"], config["input"][0]["dims"]) == ("FORMAT_NCHW", described["shape"][1:])
    values = np.random.default_rng(0).normal(0, 3, (2, *described["shape"][1:])).astype(np.float32)
    result = client.infer("colour", [tensor(described["name"], values, described["datatype"], binary)], "tensor")
    np.testing.assert_allclose(result.as_numpy("logits"), 10 * values.mean(axis=(2, 3)), atol=1e-4)


def test_the_hugging_face_client_classifies_with_and_without_parameters(server):
    with InferenceClient(model=f"{server.url}/hf/colour", token="unused") as client:
        plain = client.image_classification(solid_image(GREEN))
        assert (plain[0].label, sum(entry.score for entry in plain)) == ("green", pytest.approx(1))
        [raw] = client.image_classification(PURE_RED, top_k=1, function_to_apply="none")
        assert (raw.label, raw.score) == ("red", pytest.approx(10))
        assert client.image_classification(PURE_RED, function_to_apply="sigmoid")[1].score == pytest.approx(0.5)
        with pytest.raises(HfHubHTTPError, match="not an image"):
            client.image_classification(b"text")


@pytest.mark.parametrize("model", ["raw", "sigmoid"])
def test_hugging_face_gets_one_sigmoid_whether_or_not_the_logits_look_like_probabilities(server, model):
    black = solid_image((0, 0, 0), format="PNG")
    with InferenceClient(model=f"{server.url}/hf/{model}", token="unused") as client:
        assert [entry.score for entry in client.image_classification(black, function_to_apply="sigmoid")] == [0.5] * 3


@pytest.mark.parametrize("parameters", [{"top_k": 0}, {"top_k": True}, {"function_to_apply": "tanh"}, {"topk": 1}, 3])
def test_hugging_face_parameters_are_checked(server, parameters):
    def ask(parameters):
        task = {"inputs": base64.b64encode(PURE_RED).decode(), "parameters": parameters}
        return server.client.post("/hf/colour", json=task)

    assert "parameters may hold only" in ask(parameters).json()["error"]
    assert len(ask({"top_k": 10**30}).json()) == 3


def curl(*arguments):
    command = ["curl", "--silent", "--noproxy", "*", *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)


def test_torchserve_calls_work_with_curl(server, tmp_path):
    (photo := tmp_path / "photo.jpg").write_bytes(solid_image(BLUE))
    url = f"{server.url}/predictions/colour"
    scores = curl("-T", photo, url)
    assert (next(iter(scores)), sum(scores.values())) == ("blue", pytest.approx(1))
    assert curl("-F", f"data=@{photo}", f"{url}/1.0") == scores
    assert curl("--data-urlencode", f"body@{photo}", url) == scores
    assert curl(f"{server.url}/ping") == {"status": "Healthy"}
    error = curl("-T", photo, f"{server.url}/predictions/absent")
    assert (error["code"], error["type"], "absent" in error["message"]) == (404, "ModelNotFoundException", True)


def test_torchserve_keeps_both_classes_that_share_a_label(server):
    scores = server.client.put("/predictions/twins", content=solid_image(RED, format="PNG")).json()
    assert list(scores) == ["<b>crane</b>", "<b>crane</b> (1)", "blå"]
