"""Request bodies and query strings. Any bytes give images or a `RequestError`."""

import binascii
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any, NamedTuple
from urllib.parse import parse_qsl, unquote_to_bytes

from msgspec import Meta, Struct
from python_multipart import MultipartParser
from python_multipart.multipart import parse_options_header

from ...config.settings import read_top_k
from ...core.text import encoding_of
from ...errors import RequestError
from ..uploads import SEND_FEWER, Upload, bad_request, check_count, check_json_size, from_base64

_IMAGE_FIELDS = (b"image", b"images", b"file", b"files", b"data", b"body")
_FORM_START = tuple(name + b"=" for name in _IMAGE_FIELDS)
_JSON_START = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]{0,256}[{\[]")
_TEXT = re.compile(r"[\t\n\r\x20-\x7e]*")
_DISPOSITION = b"content-disposition"
# Quoted text is matched too, so that nothing inside it is taken for a parameter.
_PARAMETER = re.compile(rb"""(?i);\s*filename\*\s*=\s*"?(utf-8|iso-8859-1)'[\w-]*'([^;"\s]+)|"[^"]*\"""")
_MOST_OTHER_FIELDS = 64
_LONG_FIELD_BYTES = 4096
_MOST_DIGITS = 400
_TOP_K = {"anyOf": [{"type": "integer", "minimum": 1}, {"enum": ["all"]}]}


class Query(Struct):
    top_k: Annotated[
        int | None, Meta(description="How many labels to give for each image, or `all`.", extra_json_schema=_TOP_K)
    ] = None
    min_score: Annotated[float | None, Meta(description="Leave out labels that score below this.")] = None
    logits: Annotated[bool | None, Meta(description="Add the model's raw output to each result.")] = None
    embedding: Annotated[bool | None, Meta(description="Add the vector that describes each image.")] = None
    heat_map: Annotated[bool | None, Meta(description="Add a grid that shows where the top label came from.")] = None
    preview: Annotated[bool | None, Meta(description="Add the picture that the model saw, as a data URI.")] = None
    model: Annotated[str | None, Meta(description="A name from `/models`; by default the first.")] = None
    inputs: Annotated[dict[str, Any], Meta(description='Further model inputs, as `{"input.NAME": VALUE}`.')] = {}


_NAMED = [name for name in Query.__struct_fields__ if name != "inputs"]


def parse_query(text: bytes) -> Query:
    query = Query()
    for name, value in parse_qsl(text.decode(errors="replace"), keep_blank_values=True):
        if name == "model":
            query.model = value
        elif name == "top_k":
            query.top_k = parse_top_k(value)
        elif name == "min_score":
            query.min_score = _parse_min_score(value)
        elif name in ("logits", "embedding", "heat_map", "preview"):
            if value.lower() not in ("true", "false", "1", "0"):
                raise bad_request(f"{name} must be true or false, not {value!r:.40}")
            setattr(query, name, value.lower() in ("true", "1"))
        elif name.startswith("input."):
            query.inputs[name.removeprefix("input.")] = load_json(value, f"the value of {name!r:.80}")
        else:
            raise bad_request(f"unknown parameter {name!r:.80}; the parameters are {', '.join(_NAMED)} and input.NAME")
    return query


def parse_top_k(value: object) -> int:
    try:
        return read_top_k(value)
    except ValueError:
        raise bad_request(f"top_k must be a whole number of at least 1, or all, not {value!r:.40}") from None


def _parse_min_score(value: str) -> float:
    with suppress(ValueError):
        if math.isfinite(score := float(value)):
            return score
    raise bad_request(f"min_score must be a number, such as 0.35, not {value!r:.40}")


def parse_query_inputs(text: bytes) -> dict[str, object]:
    """Only `input.NAME`: other servers' clients may send parameters of their own."""
    return parse_query(b"&".join(pair for pair in text.split(b"&") if pair.startswith(b"input."))).inputs


def is_json(body: bytes) -> bool:
    """No image format starts with a bracket, so the content type, which clients often get wrong, is not needed."""
    return _JSON_START.match(body) is not None


def load_json(text: bytes | str, what: str = "the body") -> object:
    if isinstance(text, bytes):
        check_json_size(text)
    try:
        # Not strict, since the base64 command breaks its lines and shells paste them in as they are.
        return json.loads(text, strict=False, parse_int=_whole_number)
    except (ValueError, RecursionError) as error:
        raise bad_request(f"{what} is not valid JSON: {error}") from None


def _whole_number(text: str) -> int:
    if len(text) > _MOST_DIGITS:  # reading takes the square of the length
        raise ValueError(f"a number has over {_MOST_DIGITS} digits")
    return int(text)


def parse_images(body: bytes, content_type: bytes, max_images: int) -> list[Upload]:
    media_type = content_type.lower()
    if media_type.startswith(b"multipart/") and (b"boundary" in media_type or body.startswith(b"--")):
        found = _from_form(_multipart_fields(body, content_type, max_images + _MOST_OTHER_FIELDS))
    elif is_json(body) or (b"json" in media_type and _is_text(body)):
        found = _from_json(load_json(body))
    elif body.startswith(_FORM_START):
        found = _from_form(_urlencoded_fields(body, max_images + _MOST_OTHER_FIELDS))
    else:
        return [Upload(None, body)]
    uploads = list(islice(found, max_images + 1))
    check_count(len(uploads), max_images)
    if not uploads:
        raise bad_request('the request holds no image; send a file, or JSON like {"image": "BASE64"}')
    return uploads


def _is_text(data: bytes) -> bool:
    return _TEXT.fullmatch(data[:256].decode(encoding_of(data), "replace")) is not None


def _refuse_misplaced(name: str) -> None:
    if name in _NAMED or name.startswith("input."):
        raise bad_request(f"{name!r:.80} belongs in the URL, as in /predict?top_k=3, not in the body")


def _from_json(document: object) -> Iterator[Upload]:
    if not isinstance(document, dict):
        return
    for name, value in document.items():
        _refuse_misplaced(name)
        if name in ("image", "images"):
            for text in value if isinstance(value, list) else [value]:
                yield Upload(None, from_base64(text))


class _Field(NamedTuple):
    name: bytes
    file_name: bytes | None
    content: bytes


def _from_form(fields: list[_Field]) -> Iterator[Upload]:
    for name, file_name, content in fields:
        if file_name is not None:
            # A browser sends a nameless, empty file for a picker that was left alone.
            if file_name or content:
                yield Upload(file_name.decode(errors="replace") or None, content)
        elif _is_binary(content):
            yield Upload(None, content)
        elif name in _IMAGE_FIELDS:
            yield Upload(None, from_base64(content))
        else:
            _refuse_misplaced(name.decode(errors="replace"))


def _is_binary(content: bytes) -> bool:
    """Every image format has a zero byte near its start, or begins as JPEG does; a caption has neither."""
    return content.startswith(b"\xff\xd8") or b"\0" in content[:1024]


def _urlencoded_fields(body: bytes, most: int) -> list[_Field]:
    pairs = body.split(b"&", most)
    _check_field_count(len(pairs), most)
    fields = []
    for pair in pairs:
        name, _, value = pair.partition(b"=")
        content = _unquote(value.replace(b"+", b" "))
        # In base64 that was sent without escaping, a plus is a plus.
        fields.append(_Field(name, None, content if _is_binary(content) else _unquote(value)))
    return fields


def _unquote(value: bytes) -> bytes:
    if len(value) <= _LONG_FIELD_BYTES:
        return unquote_to_bytes(value)
    # That makes an object for every escape. Quoted-printable differs only in its sign, and is decoded in C.
    content = binascii.a2b_qp(value.replace(b"=", b"=3D").replace(b"%", b"="))
    if len(content) != len(value) - 2 * value.count(b"%"):
        raise bad_request("the form has a % that starts no escape; let your HTTP library encode it")
    return content


def _check_field_count(count: int, most: int) -> None:
    if count > most:
        raise RequestError("too_large", f"the form has over {most} fields; {SEND_FEWER}")


def _extended_file_name(disposition: bytes) -> bytes | None:
    """RFC 5987's `filename*`, which .NET sends and the parser passes over."""
    for match in _PARAMETER.finditer(disposition if b"*" in disposition else b""):
        if match[1]:
            name = unquote_to_bytes(match[2])
            return name if match[1].lower() == b"utf-8" else name.decode("latin-1").encode()
    return None


def _multipart_fields(body: bytes, content_type: bytes, most: int) -> list[_Field]:
    fields: list[_Field] = []
    header: list[bytes] = []
    headers: dict[bytes, bytes] = {}
    content: list[bytes] = []
    ended: list[bool] = []

    def end_header() -> None:
        if (line := b"".join(header)).lower().startswith(_DISPOSITION):
            headers[_DISPOSITION] = line[len(_DISPOSITION) :]
        header.clear()

    def end_part() -> None:
        options = parse_options_header(disposition := headers.pop(_DISPOSITION, b""))[1]
        file_name = _extended_file_name(disposition) or options.get(b"filename")
        fields.append(_Field(options.get(b"name", b""), file_name, b"".join(content)))
        _check_field_count(len(fields), most)
        content.clear()

    try:
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        if not boundary:
            raise bad_request("the Content-Type names no boundary; let your HTTP library set that header itself")
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, stop: header.append(data[start:stop]),
                "on_header_value": lambda data, start, stop: header.append(data[start:stop]),
                "on_header_end": end_header,
                "on_part_data": lambda data, start, stop: content.append(data[start:stop]),
                "on_part_end": end_part,
                "on_end": lambda: ended.append(True),
            },
        )
        parser.write(body)
    except ValueError as error:
        raise bad_request(f"the multipart body is malformed: {error}") from None
    if not ended:
        raise bad_request("the multipart body is cut short: its closing boundary is missing")
    return fields
