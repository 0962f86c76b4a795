"""Errors, in OpenAI's shape."""

import json
import logging
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from refengine.errors import CacheFull, Error, InvalidArgument, InvalidBatch
from refengine.system.files import first_problem

_TYPES = {401: "authentication_error", 404: "not_found_error"}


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

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
        text = json.dumps(self.body())  # in ASCII, whatever the message quotes
        return Response(text, self.status, headers.get(self.status), "application/json")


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
    logging.getLogger(__name__).error("a request failed", exc_info=error)
    return Refusal(f"this is a bug in refengine: {type(error).__name__}", 500)
