"""Sending JSON, whole or as server-sent events."""

import json
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from itertools import islice
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from refengine.system.cancellation import check_cancelled

Json = dict[str, Any]


def _in_pieces(value: Any) -> str:
    """As `json.dumps`, which would hold Python's lock for all of a large value.

    It is in ASCII, since a client's text may hold half of a surrogate pair, which UTF-8 cannot.
    """
    pieces, parts = json.JSONEncoder(allow_nan=False).iterencode(value), []
    while part := "".join(islice(pieces, 2**12)):
        check_cancelled()
        parts.append(part)
    return "".join(parts)


def json_response(value: Any) -> Response:
    return Response(_in_pieces(value), media_type="application/json")


def as_events(events: Iterable[Json | str], are_named: bool, are_large: bool = False) -> str:
    """are_named: whether each has a line with its type, by which clients then know it."""
    lines = []
    for event in events:
        if isinstance(event, str):
            lines.append(f"data: {event}\n\n")
            continue
        name = f"event: {event['type']}\n" if are_named else ""
        lines.append(f"{name}data: {_in_pieces(event) if are_large else json.dumps(event)}\n\n")
    return "".join(lines)


class EventStream(Response):
    """Unlike Starlette's, it closes its generator at once if the client leaves."""

    def __init__(self, texts: AsyncGenerator[str, None]) -> None:
        self._texts = texts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async with aclosing(self._texts) as texts:
            async for text in texts:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
        await send({"type": "http.response.body"})
