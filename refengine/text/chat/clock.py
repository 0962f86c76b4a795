"""The date and time that a template may write into a prompt."""

import os
import re
from datetime import UTC, datetime
from functools import partial
from typing import Any

from .template import strftime_at


def now() -> datetime:
    """SOURCE_DATE_EPOCH stops the clock, as it does for reproducible builds."""
    if re.fullmatch(r"[0-9]{1,11}", epoch := os.environ.get("SOURCE_DATE_EPOCH", "")):
        return datetime.fromtimestamp(int(epoch), UTC)
    return datetime.now().astimezone()


def variables_at(when: datetime) -> dict[str, Any]:
    strftime = partial(strftime_at, when.timetuple())
    return {
        "strftime_now": strftime,
        "date_string": strftime("%d %b %Y"),
        "datetime": strftime("%b %d %Y"),
    }


def is_read_by(source: str) -> bool:
    return any(name in source for name in variables_at(now()))
