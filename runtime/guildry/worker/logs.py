"""Structured logs on standard error: JSON lines, or plain lines for a person."""

import logging
import os
import sys

import structlog
from structlog.typing import Processor


def is_in_a_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def configure_logging() -> None:
    """GUILDRY_LOG_FORMAT is `json` (the default in a pod) or `text`; GUILDRY_LOG_LEVEL defaults to `info`."""
    default = "json" if is_in_a_pod() else "text"
    renderer: Processor
    if os.environ.get("GUILDRY_LOG_FORMAT", default) == "json":
        renderer = structlog.processors.JSONRenderer()
    else:
        # The default formatter would print local variables, and with them secrets.
        renderer = structlog.dev.ConsoleRenderer(
            colors=False, exception_formatter=structlog.dev.plain_traceback
        )
    level = logging.getLevelNamesMapping().get(os.environ.get("GUILDRY_LOG_LEVEL", "").upper(), logging.INFO)
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
