"""Trying a plan in a child process, since a mismatched GPU library can abort whatever loads it."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from typing import Literal

import numpy as np
from pydantic import BaseModel

from ..errors import ConfigError
from ..gpu.libraries import loaded_libraries
from ..system.host import child_environment
from .check import Proof, WrongAnswersError
from .ort.runner import Runner, open_runner
from .ort.session import NOT_STARTED_HINT, describe
from .plan import Plan

logger = logging.getLogger(__name__)

_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_PROGRESS_SECONDS = 15
_TIMEOUT_SECONDS = 300
_BUILD_TIMEOUT_SECONDS = 3600


class Report(BaseModel):
    outcome: Literal["passed", "wrong_answers", "failed", "bad_config"]
    reason: str = ""
    expected: list[list[float]] | None = None
    """The CPU's outputs for the check photos, if the plan has to be held to them."""
    libraries: list[str] = []
    """The paths that the child really loaded."""


def run_trial(plan: Plan) -> Report:
    building = plan.rung == "tensorrt"
    timeout = _BUILD_TIMEOUT_SECONDS if building else _TIMEOUT_SECONDS
    with (
        tempfile.TemporaryFile() as answer,
        tempfile.TemporaryFile() as chatter,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=answer,
            stderr=chatter,
            env=child_environment(),
            bufsize=0,
        ) as child,
    ):
        try:
            assert child.stdin is not None
            child.stdin.write(plan.model_dump_json().encode() + b"\n")
            finished = _wait(child, timeout, "building the TensorRT engine" if building else f"checking {plan.rung}")
        except BrokenPipeError:
            finished = True
        finally:
            child.kill()
        child.wait()
        answer.seek(0)
        chatter.seek(0)
        text, lines = answer.read(), _COLOURS.sub("", chatter.read().decode(errors="replace")).strip().splitlines()
    if text:
        report = Report.model_validate_json(text)
        # Why a provider did not start is only logged.
        errors = [line.partition("] ")[2] for line in lines if "[E:onnxruntime" in line]
        if errors and NOT_STARTED_HINT in report.reason:
            report.reason = report.reason.replace(NOT_STARTED_HINT, describe(errors[0]))
        return report
    last_words = " ".join(lines[-2:])[-400:]
    if not finished:
        return Report(outcome="failed", reason=f"it did not answer within {timeout} s")
    status = child.returncode
    ending = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    return Report(outcome="failed", reason=f"it crashed the process ({ending}): {last_words or 'no message'}")


def _wait(child: "subprocess.Popen[bytes]", timeout: float, activity: str) -> bool:
    start = time.monotonic()
    while time.monotonic() - start < timeout:
        try:
            child.wait(_PROGRESS_SECONDS)
            return True
        except subprocess.TimeoutExpired:
            logger.info("still %s (%.0f s)", activity, time.monotonic() - start)
    return False


def _try(plan: Plan) -> Report:
    try:
        proof = Proof(open_runner(plan))
        if (plan.half or plan.tuned) and plan.precision != "int8":
            on_cpu = Proof(Runner(plan.but(rung="cpu", half=False, tuned=False))).one_by_one()
            proof.expected = on_cpu.astype(np.float64) if np.isfinite(on_cpu).all() else None
        proof.one_by_one()
    except WrongAnswersError as error:
        return Report(outcome="wrong_answers", reason=str(error))
    except ConfigError as error:
        return Report(outcome="bad_config", reason=error.message)
    except Exception as error:
        return Report(outcome="failed", reason=describe(error))
    return Report(outcome="passed", expected=None if proof.expected is None else proof.expected.tolist())


def _exit_with_parent() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


def _child() -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # native libraries print banners
    plan = Plan.model_validate(json.loads(sys.stdin.buffer.readline()))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    report = _try(plan.with_session(log_level="error"))
    report.libraries = loaded_libraries()
    answer.write(report.model_dump_json())
    answer.flush()
    os._exit(0)  # unloading CUDA takes long, and proves nothing


if __name__ == "__main__":
    _child()
