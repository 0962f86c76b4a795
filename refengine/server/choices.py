"""What the routes that generate have in common: following a completion, and streaming it."""

import json
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from refengine.models.model import Model
from refengine.text.completion import Completion
from refengine.text.sampling import Logprobs

from .refusals import refusal_for
from .worker import Worker

Json = dict[str, Any]


class Choice:
    """One completion of a response. A subclass says how it looks in JSON."""

    def __init__(self, index: int, completion: Completion, model: Model) -> None:
        self.index, self.completion, self.job = index, completion, completion.job
        self.model, self._n_sent, self._has_ended = model, 0, False

    def whole(self) -> Json:
        raise NotImplementedError

    def first_chunks(self) -> Iterable[Json]:
        return ()

    def token_chunks(self, i: int) -> Iterable[Json]:
        """For token i of the answer."""
        raise NotImplementedError

    def last_chunks(self) -> Iterable[Json]:
        """With whatever text was held back, and why the answer ended."""
        raise NotImplementedError

    def new_chunks(self) -> Iterator[Json]:
        if self._has_ended:
            return
        # The worker is still adding, so the order matters: the end first, and a token's text last.
        self._has_ended = self.job.finish_reason not in (None, "error")
        n_ready = min(len(self.job.pieces), len(self.job.output))
        if self._n_sent == 0 and (n_ready or self._has_ended):
            yield from self.first_chunks()
        for i in range(self._n_sent, n_ready):
            yield from self.token_chunks(i)
        self._n_sent = n_ready
        if self._has_ended:
            yield from self.last_chunks()

    def held_back(self) -> str:
        return "".join(self.job.pieces[len(self.job.output) :])

    def bytes_of(self, token: int) -> bytes:
        return self.model.piece(token)

    def described(self, each: Logprobs) -> Json:
        """A token's log-probabilities, in the form of both OpenAI's chat and llama-server."""

        def one(token: int, logprob: float) -> Json:
            data = self.bytes_of(token)
            text = data.decode(errors="replace")
            return {"id": token, "token": text, "bytes": list(data), "logprob": logprob}

        top = [one(*pair) for pair in each.top.items()]
        return one(each.token, each.logprob) | {"top_logprobs": top}


def json_response(value: Any) -> Response:
    # In ASCII, since a client's text may hold half of a surrogate pair, which UTF-8 cannot.
    return Response(json.dumps(value, allow_nan=False), media_type="application/json")


async def chunks_of(
    worker: Worker,
    choices: Sequence[Choice],
    wrap: Callable[[Json], Json],
    closing: Callable[[], list[Json | str]],
) -> AsyncGenerator[list[Json | str], None]:
    """The events of a stream, in groups that are ready together."""
    async with aclosing(worker.follow([each.job for each in choices], True)) as progress:
        async for _ in progress:
            if chunks := [chunk for choice in choices for chunk in choice.new_chunks()]:
                yield [*map(wrap, chunks)]
    yield closing()


class EventStream(Response):
    """Server-sent events. The headers wait for the first, so that an early error has its status."""

    def __init__(self, events: AsyncGenerator[list[Json | str], None]) -> None:
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(group: list[Json | str], more: bool = True) -> None:
            lines = (each if isinstance(each, str) else json.dumps(each) for each in group)
            body = "".join(f"data: {line}\n\n" for line in lines).encode()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async with aclosing(self._events) as events:
            first = await anext(events)
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await write(first)
            try:
                async for group in events:
                    await write(group)
            except Exception as error:
                await write([refusal_for(error).body()])
            await write([], more=False)
