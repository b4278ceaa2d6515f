"""The settings that `compare.py` hands to a peer."""

import os


def knob(name: str) -> int:
    return int(os.environ[f"PEER_{name.upper()}"])
