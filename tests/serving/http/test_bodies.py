import base64
import json
from contextlib import suppress
from pathlib import Path
from unittest import mock
from urllib.parse import urlencode

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_classify.core.inputs import bind_inputs
from onnx_classify.core.recipe import Recipe
from onnx_classify.core.spec import ModelSpec, TensorSpec
from onnx_classify.errors import RequestError
from onnx_classify.serving.http import bodies
from onnx_classify.serving.http.bodies import parse_images
from onnx_classify.serving.http.huggingface import parse_task
from onnx_classify.serving.http.query import parse_query
from onnx_classify.serving.triton.infer_requests import parse_inference
from onnx_classify.serving.uploads import Upload

from ...support import SAMPLE

PHOTO = SAMPLE.read_bytes()
TEXT = base64.b64encode(PHOTO).decode()
MULTIPART = b"multipart/form-data; boundary=b"
SPEC = ModelSpec(
    name="test",
    path=Path("test.onnx"),
    content_hash="",
    image_input=TensorSpec(name="input", dtype="float32", shape=("batch", 3, 8, 8)),
    further_inputs=(TensorSpec(name="s_id", dtype="int32", shape=(1,)),),
    output=TensorSpec(name="logits", dtype="float32", shape=("batch", 3)),
    recipe=Recipe(size=(8, 8)),
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["image", "images", "inputs", "parameters", "top_k", "function_to_apply"]), inner
        )
    ),
    max_leaves=6,
)


def pieces(*words):
    return st.lists(st.sampled_from(words) | st.binary(max_size=4), max_size=12).map(b"".join)


def encode(**options):
    request = httpx.Request("POST", "http://test", **options)
    return request.read(), request.headers.get("content-type", "").encode()


def contents(body, content_type=b""):
    return [upload.content for upload in parse_images(body, content_type, 8)]


@pytest.mark.parametrize(
    "text",
    [
        base64.encodebytes(PHOTO).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(PHOTO).decode().rstrip("="),
        f" data:image/jpeg;base64,{TEXT}",
    ],
    ids=["wrapped", "url-safe", "data-uri"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_base64_as_tools_write_it(text, encoding):
    assert contents(f'{{"image": "{text}"}}'.encode(encoding)) == [PHOTO]


@pytest.mark.parametrize("text", ["https://photos.example/cat.jpg", "/etc/cat.jpg", "QQ==QQ==", "Q", "ñ", 7, None])
def test_bad_base64_is_that_images_fault_alone(text):
    good, bad = contents(json.dumps({"images": [TEXT, text]}).encode())
    assert (good, bad.code) == (PHOTO, "bad_request")


@pytest.mark.parametrize(
    "content_type",
    [b"", b"application/json", b"application/x-www-form-urlencoded", b"multipart/form-data", b"text/plain"],
)
def test_raw_bytes_under_any_content_type(content_type):
    assert contents(PHOTO, content_type) == [PHOTO]


def test_a_photo_sent_as_a_json_list_of_pixels_is_refused_unparsed():
    unfinished = json.dumps({"image": [[[120, 130, 140]] * 400] * 300}).encode()[:-1]
    with pytest.raises(RequestError, match="not its pixels"):
        parse_images(unfinished, b"application/json", 256)


def test_form_fields_may_hold_base64_of_any_size_or_a_nameless_file():
    large = PHOTO * (2_000_000 // len(PHOTO))
    fields = {"caption": (None, "a café"), "image": (None, base64.b64encode(large)), "photo": (None, PHOTO)}
    assert contents(*encode(files=fields)) == [large, PHOTO]
    assert contents(urlencode({"data": large}).encode()) == [large]
    assert contents(f"image={TEXT}".encode()) == [PHOTO]


@pytest.mark.parametrize(
    ("body", "content_type", "message"),
    [
        (encode(files={"f": PHOTO}, headers={"content-type": MULTIPART})[0][:-20], MULTIPART, "cut short"),
        (encode(files={"f": PHOTO})[0], b"multipart/form-data", "no boundary"),
        (*encode(files={"f": PHOTO}, data={"top_k": "2"}), "belongs in the URL"),
        (*encode(json={"image": TEXT, "model": "other"}), "belongs in the URL"),
        (*encode(files={"f": PHOTO}, data={"topK": "2"}), "belongs in the URL"),
        (*encode(json={"image": TEXT, "parameters": {"top_k": 1}}), "belongs in the URL"),
        (*encode(files={"f": PHOTO}, data={"classes": "cat,dog"}), "when the server starts"),
        (*encode(files={"f": PHOTO}, data={"second": TEXT}), "would not be read"),
        (*encode(json={"image": TEXT, "others": [TEXT]}), "would not be read"),
        (f'{{"image": "{TEXT}", "image": "QQ=="}}'.encode(), b"", "given twice"),
        (*encode(json={"images": []}), "no image"),
        (b"image: oops", b"application/json", "not valid JSON"),
        (b"[" * 100_000, b"", "not valid JSON"),
    ],
    ids=range(13),
)
def test_a_malformed_body_is_explained(body, content_type, message):
    with pytest.raises(RequestError, match=message):
        parse_images(body, content_type, 8)


@pytest.mark.parametrize("query", [b"top_k=-1", b"top_k=", b"top_k=1.5", b"logits=maybe", b"topk=3", b"input.a=x"])
def test_a_bad_or_misspelt_parameter_is_refused(query):
    with pytest.raises(RequestError):
        parse_query(query)


@pytest.mark.parametrize(
    ("name", "first", "same", "other"),
    [("model", "a", "a", "b"), ("top_k", "3", "3.0", "4"), ("logits", "1", "true", "0"), ("input.a", "1", "1", "[1]")],
)
def test_a_parameter_may_be_repeated_but_not_with_another_value(name, first, same, other):
    assert parse_query(f"{name}={first}&{name}={same}".encode()) == parse_query(f"{name}={first}".encode())
    with pytest.raises(RequestError, match="given twice"):
        parse_query(f"{name}={first}&{name}={other}".encode())


@seeded
@given(st.lists(st.tuples(st.text(st.characters(categories="LN"), min_size=1), st.binary()), min_size=1, max_size=8))
def test_files_come_out_of_a_form_as_they_went_in(files):
    assert parse_images(*encode(files=[("f", file) for file in files]), 8) == [Upload(*file) for file in files]


@pytest.mark.parametrize(
    "headers",
    [
        b'Content-Disposition: form-data; name="file"; filename="a b.jpg"\r\nContent-Type: image/jpeg',
        b'Content-Disposition: form-data; name="files[]"; filename="a b.jpg"',
        b'content-disposition: form-data; name="f"; filename="a b.jpg"\r\ncontent-type: a/b\r\ncontent-length: 9',
    ],
    ids=["curl", "requests", "lower case"],
)
def test_the_usual_form_of_one_file_needs_no_parser(headers, monkeypatch):
    monkeypatch.delattr(bodies, "MultipartParser")
    assert parse_images(b"--b\r\n%s\r\n\r\n%s\r\n--b--\r\n" % (headers, PHOTO), MULTIPART, 1) == [
        Upload("a b.jpg", PHOTO)
    ]


@settings(seeded, max_examples=400)
@given(
    st.just(b"a.jpg") | pieces(b'"', b"\\", b";", b" ", b"C:", b"; filename*=utf-8''x", "é".encode()),
    pieces(b"\r\n", b"--b", b"\r\n--b", b"--", b" ", b'\r\nContent-Disposition: form-data; name="top_k"\r\n\r\n'),
    st.just(b"\r\n--b--\r\n") | pieces(b"\r\n--b", b"--", b"\r\n"),
)
def test_a_form_is_read_alike_with_and_without_the_parser(name, content, end):
    body = b'--b\r\nContent-Disposition: form-data; name="f"; filename="%s"\r\n\r\n%s%s' % (name, content, end)
    if upload := bodies.only_file(body, MULTIPART):
        with mock.patch.object(bodies, "only_file", return_value=None):
            assert parse_images(body, MULTIPART, 1) == [upload]


@seeded
@given(
    st.binary()
    | json_values.map(lambda value: json.dumps(value).encode())
    | pieces(
        b"--b\r\n", b"\r\n--b--", b"\r\n", b"Content-Disposition: form-data", b'; filename="', b"; filename*=", b'"'
    )
    | pieces(b"image=", b"&", b"%", b"%ff", b"+", b"data:", b"\xff\xfe{"),
    st.just(MULTIPART) | pieces(b"multipart/", b"application/json", b"; boundary=", b"; boundary*=", b'"'),
)
def test_any_body_gives_images_or_one_of_our_errors(body, content_type):
    with suppress(RequestError):
        uploads = parse_images(body, content_type, 8)
        assert 1 <= len(uploads) <= 8
        assert all(isinstance(upload.content, bytes | memoryview | RequestError) for upload in uploads)
    with suppress(RequestError):
        assert isinstance(parse_task(body)[0], Upload)


@seeded
@given(pieces(b"top_k=", b"logits=", b"model=", b"input.s_id=", b"&", b"1", b"9" * 30, b"[", b"]", b"NaN", b"%ff"))
def test_any_query_gives_parameters_or_one_of_our_errors(text):
    with suppress(RequestError):
        query = parse_query(text)
        assert query.top_k is None or query.top_k >= 1
        assert len(bind_inputs(SPEC, query.inputs)) == 1


def tensors(name):
    return st.fixed_dictionaries(
        {
            "name": st.just(name),
            "datatype": st.sampled_from(["BYTES", "INT32", "FP16", "BF16"]),
            "shape": st.lists(st.integers(0, 2), max_size=2),
        },
        optional={
            "data": st.lists(json_values, max_size=2),
            "parameters": st.fixed_dictionaries({"binary_data_size": st.integers(0, 8)}),
        },
    )


ONE_IMAGE = {"name": "image", "datatype": "BYTES", "shape": [1], "data": ["QQ=="]}


@seeded
@given(st.just(ONE_IMAGE) | tensors("image"), tensors("s_id"), st.binary(max_size=8), st.none() | st.binary(max_size=3))
def test_any_inference_request_gives_images_or_one_of_our_errors(image, further, tail, wrong_length):
    header = json.dumps({"inputs": [image, further]}).encode()
    size = sum(tensor.get("parameters", {}).get("binary_data_size", 0) for tensor in (image, further))
    with suppress(RequestError):
        request = parse_inference(header + tail.ljust(size, b"\0")[:size], wrong_length or b"%d" % len(header), SPEC, 8)
        assert len([bind_inputs(SPEC, values) for values in request.values]) == len(request.uploads) > 0


@pytest.mark.parametrize(
    ("parameters", "name"),
    [
        (b"filename=\"=?utf-8?B?54yrLmpwZw==?=\"; filename*=utf-8''%E7%8C%AB.jpg", "猫.jpg"),
        (b"FILENAME*=ISO-8859-1'de'k%E4fer.jpg", "käfer.jpg"),
        (b"filename=\"a; filename*=utf-8''b.jpg\"", "a; filename*=utf-8''b.jpg"),
    ],
)
def test_the_extended_file_name_that_dotnet_sends_wins(parameters, name):
    body = b"--b\r\nContent-Disposition: form-data; name=file; %s\r\n\r\nphoto\r\n--b--\r\n" % parameters
    assert parse_images(body, MULTIPART, 1) == [Upload(name, b"photo")]
