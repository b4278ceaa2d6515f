"""Showing other people's text on a terminal."""


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes escaped, so that a file name cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
