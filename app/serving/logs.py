"""The log on standard error: plain lines for a command, and for a server either timed lines or JSON."""

import json
import logging
from datetime import UTC, datetime

from ..core.user_text import printable
from ..version import PACKAGE


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        time = f"{self.formatTime(record, self.datefmt)} " if self.datefmt else ""
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return f"{time}{level}{printable(record.message)}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure_logging(log_format: str, *, ours_only: bool = False) -> None:
    handler = logging.StreamHandler()
    time_format = "%Y-%m-%d %H:%M:%S" if log_format == "text" else None
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter(datefmt=time_format))
    ours = logging.getLogger(PACKAGE)
    ours.handlers, ours.propagate = [handler], False
    ours.setLevel(logging.INFO)
    # A malformed form is the client's fault, and the client is told.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    if not ours_only:
        logging.getLogger().handlers = [handler]
