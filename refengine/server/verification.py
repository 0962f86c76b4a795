"""Checking that a model wrote a saved reply, by writing it again.

The same request and seed give the same bits on any CPU and under any load. So the check is exact.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from os.path import commonprefix
from typing import Any

from refengine.errors import InvalidArgument

from .dialects import EXCHANGES
from .exchange import Exchange
from .refusals import Refusal, refusal_for
from .responses import Json
from .text_service import TextService

Texts = dict[tuple[int, str], str]  # by choice and part


@dataclass(frozen=True)
class Difference:
    choice: int
    token: int  # its place in the answer, from 0
    written: str  # that token, as this model writes it
    part: str  # such as "content"
    expected: str  # that part's text, from where the two differ
    found: str  # and the reply's


@dataclass(frozen=True)
class Verdict:
    n_tokens: int  # that this model writes
    difference: Difference | None
    is_same_fingerprint: bool


def verify(service: TextService, request: str, reply: str) -> Verdict:
    """reply: the body of a whole reply or of a stream, or a list of a stream's events."""
    try:
        events, is_streamed = _events_in(reply)
        dialect = next((each for each in EXCHANGES if each.is_ours(events[0])), None)
        heads = (each.get("response") or each.get("message") or each for each in events)
        if not dialect or not (origin := next((h for h in heads if "seed" in h), None)):
            raise InvalidArgument("the reply has no seed, so it is no answer of `refengine serve`")
        fingerprint, seed = str(origin["system_fingerprint"]), int(origin["seed"])
        offset = re.search(r"[+-]\d{4}$", fingerprint)
        zone = datetime.strptime(offset[0] if offset else "+0000", "%z").tzinfo
        now = datetime.fromtimestamp(origin["created"], zone)
        claimed = _texts(dialect, events, is_streamed)
    except InvalidArgument:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, OSError) as error:
        raise InvalidArgument(
            f"the reply is not as the server writes one: {error!r:.200}"
        ) from None
    except RecursionError:
        raise InvalidArgument("the reply is nested too deep") from None
    try:
        exchange = dialect(service, dialect.read(request.encode()), now, seed)
    except (Refusal, ValueError) as error:
        raise InvalidArgument(f"the request: {refusal_for(error)}") from None
    if (named := exchange.origin["seed"]) != seed:
        raise InvalidArgument(f"the reply has the seed {seed}, and the request or --seed {named}")

    by_step = _written(exchange)
    written = [event for _, events in by_step for event in events]
    if not is_streamed:
        written = whole if isinstance(whole := exchange.whole(), list) else [whole]
    ours = _texts(dialect, written, is_streamed)
    differences = [
        _located(exchange, by_step, key, ours.get(key, ""), claimed.get(key, ""))
        for key in ours | claimed
        if ours.get(key) != claimed.get(key)
    ]
    return Verdict(
        n_tokens=sum(len(job.output) for job in exchange.jobs),
        difference=min(differences, key=lambda each: (each.choice, each.token), default=None),
        is_same_fingerprint=fingerprint == service.fingerprint(now),
    )


def _events_in(reply: str) -> tuple[list[Any], bool]:
    """And whether they are a stream's. The list that /completion gives reads as one."""
    if reply.lstrip().startswith(("data:", "event:", ":")):
        lines = re.findall(r"^data: *(.*?)\s*$", reply, re.MULTILINE)
        return [json.loads(line) for line in lines if line != "[DONE]"], True
    whole = json.loads(reply)
    return (whole, True) if isinstance(whole, list) else ([whole], False)


def _texts(dialect: type[Exchange[Any]], events: Iterable[Json], is_streamed: bool) -> Texts:
    texts: Texts = defaultdict(str)
    for event in events:
        for choice, part, text in dialect.texts_in(event, is_streamed):
            if text:
                texts[int(choice), part] += text
    return texts


def _written(exchange: Exchange[Any]) -> list[tuple[list[int], list[Json]]]:
    """After each step, how many tokens each choice has, and the new events."""
    scheduler, by_step = exchange.service.scheduler, []
    for job in exchange.jobs:
        scheduler.start(job)
    while scheduler.jobs:
        scheduler.step()
        for error in (job.error for job in exchange.jobs if job.error):
            raise error
        by_step.append(([len(job.output) for job in exchange.jobs], list(exchange.new_events())))
    return by_step


def _located(
    exchange: Exchange[Any],
    by_step: list[tuple[list[int], list[Json]]],
    key: tuple[int, str],
    ours: str,
    claimed: str,
) -> Difference:
    """The token that wrote the first character to differ, or else the one after the part's last."""
    (choice, part), n_same = key, len(commonprefix([ours, claimed]))  # noqa: RUF071 - not paths
    if not 0 <= choice < len(exchange.jobs):
        raise InvalidArgument(f"the reply has a choice {choice}, and the request asks for none")
    job, n_characters = exchange.jobs[choice], 0
    token, first_said = len(job.output), part.partition(" in ")[0]  # if this only repeats it
    for counts, events in by_step if part != "reason to end" else ():
        if new := _texts(type(exchange), events, is_streamed=True).get((choice, first_said)):
            n_characters += len(new)
            token = max(counts[choice] - (n_characters > n_same), 0)
            if n_characters > n_same:
                break
    ids = job.output[token : token + 1] or ([] if job.end_token is None else [job.end_token])
    expected, found = (text[n_same : n_same + 40] for text in (ours, claimed))
    return Difference(choice, token, exchange.spelt(ids), part, expected, found)
