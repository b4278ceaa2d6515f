"""The images of a request, and the checks that every protocol makes on the way to them."""

import binascii
import json
from typing import NamedTuple

from ..errors import RequestError
from ..images.formats.header import Header

SEND_FEWER = "send fewer at a time, or raise max_images in the server's config"
MOST_PARTS = 200_000
"""A request may hold this many JSON arrays, objects and keys, or this many protobuf fields."""
_MOST_DIGITS = 400
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Upload(NamedTuple):
    source: str | None
    content: bytes | memoryview | RequestError
    """This is the image file, or why it could not be taken out of the request. Only a lone image may be a view."""
    header: Header | None = None
    """This is set if `content` is a tensor."""


def bad_request(message: str) -> RequestError:
    return RequestError("bad_request", message)


def check_json_size(text: bytes, most_values: int = 100_000, remedy: str = "the image file, not its pixels") -> None:
    """Refuse millions of values, since parsing them would take seconds and fifty times their size in memory."""
    if len(text) <= min(most_values, MOST_PARTS):
        return
    # Searching is far quicker than counting, and base64 has none of these. But each data URI has a colon and a comma.
    counts = {mark: text.count(mark, text.find(mark), text.rfind(mark) + 1) for mark in b",[{:" if mark in text}
    if counts.pop(ord(","), 0) > most_values:
        raise bad_request(f"the body has over {most_values:,} JSON values; send {remedy}")
    if sum(counts.values()) > MOST_PARTS:
        raise bad_request(f"the body has over {MOST_PARTS:,} JSON arrays, objects and keys; send {remedy}")


def load_json(text: bytes | str, what: str = "the body") -> object:
    if isinstance(text, bytes):
        check_json_size(text)
    try:
        # Line breaks are allowed in strings, since the base64 command writes them and shells keep them.
        return json.loads(text, strict=False, parse_int=_whole_number, object_pairs_hook=_refuse_repeated_keys)
    except (ValueError, RecursionError) as error:
        raise bad_request(f"{what} is not valid JSON: {error}") from None


def check_keys_come_once(text: bytes) -> None:
    """Refuse JSON that gives a key two values, of which msgspec keeps the last. Numbers stay text, for speed."""
    json.loads(text, parse_int=str, parse_float=str, object_pairs_hook=_refuse_repeated_keys)


def _whole_number(text: str) -> int:
    if len(text) > _MOST_DIGITS:  # The time to read a number grows with the square of its length.
        raise ValueError(f"a number has over {_MOST_DIGITS} digits")
    return int(text)


def _refuse_repeated_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members = dict(pairs)
    if len(members) < len(pairs):
        for name, value in pairs:
            if members[name] != value:
                raise bad_request(f"the key {name!r:.80} is given twice, with different values; give it once")
    return members


def check_count(count: int, max_images: int) -> None:
    if count > max_images:
        raise RequestError("too_large", f"the request has over {max_images} images; {SEND_FEWER}")


def from_base64(text: object) -> bytes | RequestError:
    if not isinstance(text, str | bytes):
        return bad_request("an image must be a base64 string")
    data = (text.encode(errors="replace") if isinstance(text, str) else text).strip()
    if data[:5].lower() == b"data:":
        data = data.partition(b",")[2]
    elif b"://" in data[:16]:
        return bad_request("the server fetches no URLs; send the image itself")
    data = data.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error as error:
        return bad_request(f"the image is not valid base64 ({error}); send the file's content, not its name")
