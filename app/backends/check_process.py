"""Trying a plan in a child process, since a mismatched GPU library can abort whatever loads it."""

import contextlib
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Literal, NoReturn

import numpy as np
from pydantic import BaseModel

from ..core.failures import describe, is_out_of_memory
from ..errors import ConfigError
from ..gpu.libraries import loaded_libraries
from ..system.host import child_environment
from .base import REASON_IS_LOGGED
from .check import Check, WrongAnswersError
from .plan import Plan
from .registry import REFERENCE, backend_for

logger = logging.getLogger(__name__)

_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_PROGRESS_SECONDS = 15
_TIMEOUT_SECONDS = 300
_BUILD_TIMEOUT_SECONDS = 3600
_SENT_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")

libraries_checked: set[str] = set()
"""The paths that this process's checks have loaded, whether or not they passed."""


class Report(BaseModel):
    outcome: Literal["passed", "wrong_answers", "failed", "interrupted", "bad_config"]
    """`interrupted` says nothing about the plan: the child was killed, or ran out of time or memory."""
    reason: str = ""
    expected: dict[str, list[list[float]]] = {}
    """The reference's outputs for the check photos, if the plan has to be held to them."""
    libraries: list[str] = []
    """The paths that the child really loaded."""
    images_per_second: float = 0.0
    """From a child that measures it."""


def check_in_child(plan: Plan, module: str = __name__) -> Report:
    """`module` is one that calls `answer_parent` when it is run."""
    building = plan.build_dir is not None
    timeout, start = _BUILD_TIMEOUT_SECONDS if building else _TIMEOUT_SECONDS, time.monotonic()
    with tempfile.TemporaryFile() as request, contextlib.ExitStack() as stack:
        request.write(plan.model_dump_json().encode())
        request.seek(0)
        command, pipe = [sys.executable, "-P", "-m", module], subprocess.PIPE
        child = stack.enter_context(
            subprocess.Popen(command, stdin=request, stdout=pipe, stderr=pipe, env=child_environment())
        )
        stack.callback(child.kill)
        while (spent := time.monotonic() - start) < timeout:
            if spent >= _PROGRESS_SECONDS:
                logger.info("still %s %s (%.0f s)", "building for" if building else "checking", plan.rung, spent)
            with contextlib.suppress(subprocess.TimeoutExpired):
                answer, log = child.communicate(timeout=min(_PROGRESS_SECONDS, timeout))
                return _read_report(answer.strip(), log.decode(errors="replace"), child.returncode)
    return Report(outcome="interrupted", reason=f"it did not answer within {timeout} s")


def _read_report(answer: bytes, log: str, status: int) -> Report:
    lines = _COLOURS.sub("", log).strip().splitlines()
    if answer and not status:
        report = Report.model_validate_json(answer)
        libraries_checked.update(report.libraries)
        if errors := [line.partition("] ")[2] for line in lines if "[E:onnxruntime" in line]:
            report.reason = report.reason.replace(REASON_IS_LOGGED, describe(errors[0]))
        return report
    ending = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    if ending in _SENT_FROM_OUTSIDE:
        return Report(outcome="interrupted", reason=f"its check was killed ({ending}), perhaps for want of memory")
    last_words = " ".join(lines[-2:])[-400:]
    return Report(outcome="failed", reason=f"it crashed the process ({ending}): {last_words or 'no message'}")


def answer_parent(work: Callable[[Plan], Report]) -> NoReturn:
    answer, writing = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)  # native libraries print banners

    def exit_with_parent() -> None:
        # By writing, since on Windows a thread that waits to read standard input blocks the loading of libraries.
        with contextlib.suppress(OSError):
            while True:
                time.sleep(1)
                with writing:
                    os.write(answer.fileno(), b" ")
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        report = work(Plan.model_validate_json(sys.stdin.buffer.read()).with_session(log_level="error"))
    except WrongAnswersError as error:
        report = Report(outcome="wrong_answers", reason=str(error))
    except ConfigError as error:
        report = Report(outcome="bad_config", reason=error.message)
    except Exception as error:
        report = Report(outcome="interrupted" if is_out_of_memory(error) else "failed", reason=describe(error))
    report.libraries = loaded_libraries()
    with writing:
        answer.write(report.model_dump_json().encode())
        answer.flush()
        os._exit(0)  # unloading CUDA takes long, and proves nothing


def _check(plan: Plan) -> Report:
    backend = backend_for(plan.rung)
    runner, expected = backend.open(plan), {}
    if (plan.half or plan.tuned) and plan.precision != "int8":
        reference = Plan(spec=plan.spec, settings=plan.settings, cache_dir=plan.cache_dir, rung=REFERENCE)
        outputs = Check(backend_for(REFERENCE).open(reference)).one_by_one()
        if all(np.isfinite(rows).all() for rows in outputs.values()):
            expected = {name: rows.astype(np.float64) for name, rows in outputs.items()}
    check = Check(runner, expected)
    if backend.traits.builds_slowly:
        # What is built must cover every batch size, and is tuned for the first that it meets.
        check.batch(runner.max_batch_size)
    check.one_by_one()
    if backend.traits.builds_slowly and runner.can_launch_ahead:
        check.two_at_once()
    return Report(outcome="passed", expected={name: rows.tolist() for name, rows in expected.items()})


if __name__ == "__main__":
    answer_parent(_check)
