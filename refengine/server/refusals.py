"""Errors, in OpenAI's shape or in Anthropic's."""

import json
import logging
import traceback
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from refengine.errors import CacheFull, Error, InvalidArgument, InvalidBatch
from refengine.system.files import first_problem

_TYPES = {401: "authentication_error", 404: "not_found_error"}
_ANTHROPIC_TYPES = _TYPES | {
    403: "permission_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class Refusal(Exception):
    """param: the field at fault. code: OpenAI's name for the cause, by which clients know it."""

    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": _TYPES.get(self.status, usual)}
        return {"error": error | {"param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": kind, "message": str(self), **details}}

    def response(self, request: Request) -> Response:
        is_anthropics = "anthropic-version" in request.headers
        is_anthropics |= request.scope["path"].startswith("/v1/messages")
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
        # In ASCII, whatever the message quotes.
        text = json.dumps(self.anthropic_body() if is_anthropics else self.body())
        return Response(text, self.status, headers.get(self.status), "application/json")


def not_implemented(what: str, param: str) -> Refusal:
    return Refusal(f"{what} is not implemented", param=param, code="unsupported_parameter")


def too_long(what: str) -> Refusal:
    return Refusal(f"the context length is exceeded: {what}", code="context_length_exceeded")


def refusal_for(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case ValidationError():
            field = next(map(str, error.errors()[0]["loc"]), None)
            return Refusal(first_problem(error, whole="the body"), param=field)
        case HTTPException():
            return Refusal(error.detail, error.status_code)
        case CacheFull():
            return too_long(str(error))
        case InvalidArgument() | InvalidBatch():
            return Refusal(str(error))
        case Error():
            return Refusal(str(error), 500)
    frames = "".join(traceback.format_tb(error.__traceback__))  # the message may quote a client
    for line in f"Traceback:\n{frames}{type(error).__name__}".splitlines():
        logging.getLogger(__name__).error(line)
    return Refusal(f"this is a bug in refengine: {type(error).__name__}", 500)
