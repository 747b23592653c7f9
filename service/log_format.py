"""The format of log messages, in the server and in the background process."""

import logging
from datetime import UTC, datetime

import msgspec


class JsonFormatter(logging.Formatter):
    """Formats the other messages of gunicorn and the service like the access log."""

    def format(self, record: logging.LogRecord) -> str:
        line = {"time": datetime.now(UTC), "level": record.levelname.lower(), "message": record.getMessage()}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return msgspec.json.encode(line).decode()
