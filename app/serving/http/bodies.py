"""Taking the images out of a request's body. Any bytes give images or a `RequestError`."""

import binascii
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from python_multipart import MultipartParser
from python_multipart.multipart import parse_options_header

from ...core.user_text import encoding_of
from ...errors import RequestError
from ..uploads import SEND_FEWER, Upload, bad_request, check_count, from_base64, load_json
from .query import refuse_option_in_body

_IMAGE_FIELDS = (b"image", b"images", b"file", b"files", b"data", b"body")
_FORM_START = tuple(name + b"=" for name in _IMAGE_FIELDS)
_JSON_START = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]{0,256}[{\[]")
_TEXT = re.compile(r"[\t\n\r\x20-\x7e]*")
_DISPOSITION = b"content-disposition"
# Quoted text is matched too, so that nothing inside it is taken for a parameter.
_PARAMETER = re.compile(rb"""(?i);\s*filename\*\s*=\s*"?(utf-8|iso-8859-1)'[\w-]*'([^;"\s]+)|"[^"]*\"""")
_USUAL_FORM_TYPE = re.compile(rb'multipart/form-data; ?boundary=("?)([\w+.-]{1,70})\1')
_USUAL_FILE_HEADERS = re.compile(
    rb'\r\n[Cc]ontent-[Dd]isposition: form-data; name="[\w\[\].-]{0,99}"; filename="([^"\\\r\n\0]{1,999})"\r\n'
    rb"(?:[Cc]ontent-(?:[Tt]ype|[Ll]ength): [\w/+.-]{1,99}\r\n){0,2}\r\n"
)
_MOST_OTHER_FIELDS = 64
_LONG_FIELD_BYTES = 4096
# These begin a data URI, and the base64 of a JPEG and of a PNG.
_BASE64_STARTS = ("data:image/", "/9j/", "iVBORw0K")


def is_json(body: bytes) -> bool:
    """Tell JSON by its first bracket, with which no image starts. Clients often get the content type wrong."""
    return _JSON_START.match(body) is not None


def parse_images(body: bytes, content_type: bytes, max_images: int) -> list[Upload]:
    if upload := only_file(body, content_type):
        return [upload]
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


def only_file(body: bytes, content_type: bytes) -> Upload | None:
    """Return the file of a form as curl, browsers and libraries write it. Any other form is left to the parser.

    That parser reads a part's headers byte by byte in Python, which costs as much as all the rest of a request.
    """
    form = _USUAL_FORM_TYPE.fullmatch(content_type)
    headers = form and body.startswith(b"--" + form[2]) and _USUAL_FILE_HEADERS.match(body, 2 + len(form[2]))
    if not (form and headers):
        return None
    start, delimiter = headers.end(), b"\r\n--" + form[2]
    end = body.find(delimiter, start - 2)
    if end < start or not body.startswith(b"--", end + len(delimiter)):
        return None
    return Upload(headers[1].decode(errors="replace"), memoryview(body)[start:end])


def _is_text(data: bytes) -> bool:
    return _TEXT.fullmatch(data[:256].decode(encoding_of(data), "replace")) is not None


def _check_unread(name: str, value: object) -> None:
    """Refuse a field that is not read, if its sender must have meant it to be."""
    refuse_option_in_body(name)
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, str) and first.startswith(_BASE64_STARTS):
        raise bad_request(f'the image in {name!r:.80} would not be read; send base64 as "image" or "images"')


def _from_json(document: object) -> Iterator[Upload]:
    if not isinstance(document, dict):
        return
    for name, value in document.items():
        if name in ("image", "images"):
            for text in value if isinstance(value, list) else [value]:
                yield Upload(None, from_base64(text))
        else:
            _check_unread(name, value)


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
            _check_unread(name.decode(errors="replace"), content[:16].decode("latin-1"))


def _is_binary(content: bytes) -> bool:
    """Tell an image from a caption: every format has a zero byte near its start, or begins as JPEG does."""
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
    # `unquote_to_bytes` makes an object for every escape. Quoted-printable is alike, and is decoded in C.
    content = binascii.a2b_qp(value.replace(b"=", b"=3D").replace(b"%", b"="))
    if len(content) != len(value) - 2 * value.count(b"%"):
        raise bad_request("the form has a % that starts no escape; let your HTTP library encode it")
    return content


def _check_field_count(count: int, most: int) -> None:
    if count > most:
        raise RequestError("too_large", f"the form has over {most} fields; {SEND_FEWER}")


def _extended_file_name(disposition: bytes) -> bytes | None:
    """Return RFC 5987's `filename*`, which .NET sends and the parser passes over."""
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
