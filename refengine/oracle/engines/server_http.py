"""JSON over HTTP, within limits of time and size. The API key goes into no message."""

import json
import time
from typing import Any, TypeVar

import httpx2
from pydantic import BaseModel, ValidationError

from refengine.errors import InvalidArgument
from refengine.oracle.formats.mismatch import Wrong
from refengine.oracle.formats.protocol import BadReply, EngineError
from refengine.system.files import first_problem

from .process import Hung

MAX_REPLY_BYTES = 1 << 24

Shape = TypeVar("Shape", bound=BaseModel)


class Refused(EngineError):
    """The server answered with an error, or with something other than JSON."""

    def __init__(self, what: str, said: str, status: int = 0) -> None:
        super().__init__(what, said, Wrong.ERROR if status else Wrong.OTHER)
        self.status = status


class Connection:
    """Several threads may use it at once. No socket outlasts a request, so it needs no closing."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        address = _parsed(url)
        if api_key and not all("!" <= character <= "~" for character in api_key):
            raise InvalidArgument("the API key may hold only printable ASCII, without spaces")
        self.url, self.timeout, self._api_key = str(address).rstrip("/"), timeout, api_key
        self.is_local = address.host in ("127.0.0.1", "::1", "localhost")
        self._has_answered = False
        self._client = httpx2.Client(
            base_url=self.url.removesuffix("/v1"),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            # A server may close an idle connection as we use it, which would look like a crash.
            limits=httpx2.Limits(max_keepalive_connections=0),
            trust_env=not self.is_local,  # a proxy cannot reach this machine's own ports
        )

    def read(self, path: str, shape: type[Shape], body: Any = None, **query: str) -> Shape:
        try:
            return shape.model_validate(self.ask(path, body, **query))
        except ValidationError as error:
            problem = first_problem(error, whole="the reply")
            raise Refused(f"{path} gives a reply of another form", problem) from None

    def ask(self, path: str, body: Any = None, **query: str) -> Any:
        """POST a body or, without one, GET. It waits for a server that is loading its model."""
        deadline = time.monotonic() + self.timeout
        status, data = self._exchange(path, body, query, deadline)
        while status in (429, 503) and time.monotonic() + 1 < deadline:
            time.sleep(0.25)
            status, data = self._exchange(path, body, query, deadline)
        self._has_answered = True
        if status in (401, 403):
            advice = "refuses this API key" if self._api_key else "needs an API key"
            raise InvalidArgument(f"{self.url} {advice}: set REFENGINE_API_KEY or give --api-key")
        if status != 200:
            raise Refused(f"{path} answers {status}", self._complaint(data), status)
        try:
            return json.loads(data)
        except (ValueError, RecursionError):
            raise Refused(f"{path} does not answer in JSON", self._complaint(data)) from None

    def quoted(self, text: object) -> str:
        """The server's own words, made fit for a message."""
        hidden = str(text).replace(self._api_key, "[key]") if self._api_key else str(text)
        return " ".join(hidden.split())[:200]

    def _exchange(
        self, path: str, body: Any, query: dict[str, str], deadline: float
    ) -> tuple[int, bytes]:
        method, data = "GET" if body is None else "POST", bytearray()
        try:
            with self._client.stream(
                method, path, json=body, params=query, timeout=self.timeout
            ) as reply:
                for chunk in reply.iter_bytes():
                    data += chunk
                    if len(data) > MAX_REPLY_BYTES:
                        raise BadReply(f"its reply is over {MAX_REPLY_BYTES >> 20} MB")
                    if time.monotonic() > deadline:
                        raise httpx2.ReadTimeout("")
                return reply.status_code, bytes(data)
        except httpx2.TimeoutException:
            what, said, kind = f"did not answer within {self.timeout:g} s", None, Wrong.HANG
        except httpx2.HTTPError as error:
            what, kind = "gives no answer", Wrong.CRASH
            said = self.quoted(error) or type(error).__name__
        if self._has_answered:  # so it has crashed or hung, and we cannot start it again
            raise Hung(f"it {what}", said, kind)
        raise InvalidArgument(f"{self.url} {what}" + (f": {said}" if said else ""))

    def _complaint(self, data: bytes) -> str:
        try:
            return self.quoted(json.loads(data)["error"]["message"])
        except (ValueError, LookupError, TypeError, RecursionError):
            return self.quoted(data.decode(errors="replace"))


def _parsed(url: str) -> httpx2.URL:
    """No message repeats the URL, which may hold a password."""
    try:
        address = httpx2.URL(url)
        is_sound = address.scheme in ("http", "https") and address.host
    except (httpx2.InvalidURL, ValueError):
        is_sound = False
    if not is_sound or not 0 <= (address.port or 0) < 2**16:
        raise InvalidArgument("--url needs an address such as http://127.0.0.1:8080")
    if address.userinfo or address.query or address.fragment:
        raise InvalidArgument("--url takes no password or query; give a key with --api-key")
    return address
