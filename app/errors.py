"""Our errors are split by whose fault they are."""

import importlib.util
from typing import Any, Literal

ImageCode = Literal[
    "unreadable", "bad_request", "too_large", "unsupported_format", "corrupt_image", "inference_failed", "unavailable"
]
RequestCode = Literal[
    "bad_request", "unauthorized", "unknown_model", "timeout", "too_large", "overloaded", "unavailable"
]


class ClassifyError(Exception):
    """This is an expected failure. `code` is for programs, and `message` names the cause and the remedy."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message

    def __reduce__(self) -> tuple[Any, ...]:
        # The subclasses' constructors differ, and Ray copies errors between processes.
        return Exception.__new__, (type(self), self.message), self.__dict__

    def to_dict(self) -> dict[str, str]:
        return {"code": self.code, "message": self.message}


class ImageError(ClassifyError):
    """One image failed. It takes that image's place among the results and leaves the others alone."""

    def __init__(self, code: ImageCode, message: str) -> None:
        super().__init__(code, message)


class RequestError(ClassifyError):
    """A whole call or HTTP request is refused."""

    def __init__(self, code: RequestCode, message: str) -> None:
        super().__init__(code, message)


class ConfigError(ClassifyError):
    """A flag, variable, config file or the installation needs changing."""

    def __init__(self, message: str) -> None:
        super().__init__("bad_config", message)


class ModelError(ClassifyError):
    """The model cannot be found, read or used as a classifier."""

    def __init__(self, message: str) -> None:
        super().__init__("bad_model", message)


class ProviderError(ClassifyError):
    """A rung of the provider ladder does not work."""

    def __init__(self, message: str) -> None:
        super().__init__("no_provider", message)


class NoProviderError(ProviderError):
    def __init__(self, model: str, passed_over: dict[str, str]) -> None:
        reasons = "; ".join(f"{rung}: {reason}" for rung, reason in passed_over.items())
        super().__init__(f"no listed provider can run {model}. {reasons}. See `classify doctor`.")
        self.passed_over = passed_over


class NotInstalledError(ProviderError):
    """This host lacks a rung's hardware or libraries."""


class SetAsideError(ProviderError):
    """A rung may well work, but another suits this run better."""


def install_command(extra: str) -> str:
    """Return the command that adds an extra, worded to follow "run"."""
    return f"`pip install '.[{extra}]'` in the onnx-classify checkout"


def require_extra(extra: str, module: str, task: str) -> None:
    """Refuse a task whose extra is missing, without importing the extra's `module`."""
    if importlib.util.find_spec(module) is None:
        raise ConfigError(f"{task} needs the {extra} extra; run {install_command(extra)}")
