"""A short chat's first token, beside the heaviest request of each kind. With -s this prints it."""

import json
import random
import socket
import time
from contextlib import closing
from statistics import median

import pytest
from support.load import WORDS
from support.models import SMOLLM
from support.serving import Served

pytestmark = [pytest.mark.benchmark, pytest.mark.real_model]

MODELS = SMOLLM, "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
N_CHATS, N_CTX, BODY = 15, 8192, 8 * 2**20 - 2**14
ENDLESS = {"prompt": "Once", "ignore_eos": True}
CHAT = "/v1/chat/completions"
rng = random.Random(0)


def ids(n):
    return [rng.randrange(100, 40000) for _ in range(n)]


def prose(n_characters):
    return " ".join(rng.choices(WORDS[:10], k=n_characters // 4))[:n_characters]


def schema(n):
    fields = {f"p{i}": {"type": "string", "pattern": f"^[a-z]{{{i % 90},99}}$"} for i in range(n)}
    return {"type": "object", "properties": fields, "required": [*fields]}


# Each has a route, a body, and the seconds for which it runs before the first chat.
HEAVIEST = {
    "128 prompts of 8,000 tokens": lambda: (
        "/completion",
        {"prompt": [ids(8000) for _ in range(128)]},
        0,
    ),
    "One such prompt, far into it": lambda: ("/completion", {"prompt": ids(N_CTX - 1)}, 9),
    "Scoring prompts, with 128 alternatives": lambda: (
        "/v1/completions",
        {"prompt": [ids(2000) for _ in range(16)], "echo": True, "logprobs": 128, "stream": True},
        0,
    ),
    "128 endless choices": lambda: ("/completion", ENDLESS | {"n": 128}, 0),
    "The same, with every sampler at its limits": lambda: (
        "/completion",
        ENDLESS
        | {"n": 128, "n_probs": 128, "top_k": 0, "typical_p": 0.9, "repeat_last_n": -1}
        | {"dry_multiplier": 1, "dry_base": 1.0001, "dry_penalty_last_n": -1}
        | {"dry_sequence_breakers": [prose(1024) for _ in range(64)]}
        | {"stop": [prose(1024) for _ in range(64)], "logit_bias": [[i, 1] for i in ids(2**14)]},
        0,
    ),
    "The same, with an ambiguous grammar": lambda: (
        "/completion",
        ENDLESS | {"n": 128, "grammar": 'root ::= x x "!"\nx ::= x x | x [a-m] x | [a-z ]'},
        0,
    ),
    "A GBNF of 12,000 chained rules": lambda: (
        "/completion",
        ENDLESS
        | {"grammar": "root ::= r0\nr12000 ::= [a-z]*\n" + "".join(_rule(i) for i in range(12000))},
        0,
    ),
    "A schema of 1,000 patterns": lambda: (
        "/completion",
        {"prompt": "Once", "json_schema": schema(1000)},
        0,
    ),
    "A chat of 200,000 messages": lambda: (
        "/v1/messages/count_tokens",
        {"messages": [{"role": r, "content": "a"} for r in ["assistant", "user"] * 100_000]},
        0,
    ),
    "Tokenizing 8 MiB": lambda: ("/tokenize", {"content": prose(BODY), "with_pieces": True}, 0),
    "Embedding 2,048 texts": lambda: (
        "/v1/embeddings",
        {"model": MODELS[1], "input": [prose(BODY // 2048 - 8) for _ in range(2048)]},
        0,
    ),
    "Embedding 8,000 tokens with a decoder": lambda: ("/embedding", {"input": [ids(8000)] * 16}, 9),
    "Reranking 2,048 texts": lambda: (
        "/v1/rerank",
        {"query": "a", "documents": [prose(2500) for _ in range(2048)]},
        5,
    ),
}


def _rule(i):
    return f"r{i} ::= r{i + 1}\n"


@pytest.fixture(scope="module")
def served():
    with Served(*MODELS, "-q", "q8_0", "-t", 2, "--embeddings") as served:
        yield served


def first_token(served):
    messages = [{"role": "user", "content": f"What is {rng.randrange(10**4)} called in French?"}]
    start = time.perf_counter()
    with served.http.stream("POST", CHAT, json={"messages": messages, "stream": True}) as response:
        assert '"role": "assistant"' in next(response.iter_lines())  # it comes with that token
    return time.perf_counter() - start


def sent(served, path, data):
    connection = socket.create_connection(("127.0.0.1", int(served.url.rpartition(":")[2])))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    connection.setblocking(False)
    return connection


def status_of(connection):
    """None while the request is under way, which a stream is for as long as this runs."""
    try:
        head = connection.recv(200, socket.MSG_PEEK)
    except BlockingIOError:
        return None
    return None if b"event-stream" in head else int(head.split()[1])


def cpu_seconds(served):
    with open(f"/proc/{served.process.pid}/stat") as stat:  # noqa: PTH123
        return sum(map(int, stat.read().rpartition(")")[2].split()[11:13])) / 100


@pytest.mark.parametrize("kind", HEAVIEST)
def test_beside(served, kind):
    path, body, head_start = HEAVIEST[kind]()
    data, alone, beside, statuses = json.dumps(body).encode(), [], [], set()
    for _ in range(N_CHATS):
        time.sleep(0.05)
        alone.append(first_token(served))
    while len(beside) < N_CHATS:  # a request that ends is sent again
        with closing(sent(served, path, data)) as heavy:
            time.sleep(head_start)
            while len(beside) < N_CHATS and not status_of(heavy):
                beside.append(first_token(served))
                time.sleep(rng.uniform(0.05, 0.25))
            statuses.add(status_of(heavy))
    left = time.perf_counter()
    while (before := cpu_seconds(served), time.sleep(0.1), cpu_seconds(served) - before)[2] > 0.02:
        pass
    idle = time.perf_counter() - left - 0.1
    base = median(alone)
    ratios = f"{median(beside) / base:.1f} | {max(beside) / base:.1f}"
    print(f"\n| {kind} | {1000 * base:.0f} ms | {ratios} | {idle:.1f} s |", *statuses - {None})
