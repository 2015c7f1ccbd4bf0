"""The daemon's log on standard error, as text or JSON lines."""

import json
import logging
from datetime import datetime, timezone

from batchproc.host import diagnostics
from batchproc.settings.daemon import Settings


class _Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        time, message = moment.replace("+00:00", "Z"), super().format(record)
        if not self._as_json:
            return f"{time} {record.levelname} {message}"
        line = {"time": time, "level": record.levelname.lower(), "logger": record.name}
        return json.dumps(line | {"message": message.removeprefix("batchproc: ")})


def configure(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=settings.log_format == "json"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    diagnostics.logger.setLevel(logging.INFO)
