"""Where a member lies in its archive."""

from typing import NamedTuple

IN_TAR, ENCRYPTED, LINK, SPARSE = -1, -2, -3, -4


class Member(NamedTuple):
    offset: int
    """Of its content in a tar, and of its own header in a zip."""
    size: int
    """As stored."""
    method: int
    """Zip's number for its compression, or one of the names above."""
    checksum: int = 0


class DamagedError(Exception):
    """Raised once every member that could be found has been given."""


Found = tuple[str, Member, bytes]
"""A member with its name and, if they came at no cost, its first bytes."""
