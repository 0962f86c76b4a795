"""Mixed requests for a server, and clients that send them."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

WORDS = "the of a cache token hello window river stone green slowly under 12 é mind".split()
SCHEMA = {"type": "array", "items": {"enum": WORDS}, "maxItems": 4}


def mixed_requests(n, seed, longest):
    """Short and long, many with a common start. `longest` is in words."""
    rng = random.Random(seed)

    def text(n_words):
        return " ".join(rng.choices(WORDS, k=n_words))

    starts, requests = ["", *(text(rng.randrange(longest // 3, longest)) for _ in range(5))], []
    for _ in range(n):
        start, rest = rng.choice(starts), text(rng.choice([1, 5, longest // 5]))
        body = {"max_tokens": rng.choice([1, 8, 24]), "seed": rng.randrange(99), "stream": True}
        body |= rng.choice([{}, {"temperature": 0}, {"json_schema": SCHEMA}, {"n": 2}])
        if rng.random() < 0.5:
            messages = [{"role": "system", "content": start}, {"role": "user", "content": rest}]
            body |= {"messages": messages, "logprobs": True, "top_logprobs": 2}
            requests.append(("/v1/chat/completions", body))
        else:
            body |= {"prompt": start + rest, "logprobs": 2, "echo": rng.random() < 0.1}
            requests.append(("/v1/completions", body))
    return requests


def answer(served, path, body, n_chunks=None):
    """Every chunk of each choice. With n_chunks, the client leaves after that many."""
    choices = {}
    with served.http.stream("POST", path, json=body) as response:
        assert response.status_code == 200, response.read()
        for i, line in enumerate(x for x in response.iter_lines() if x.startswith("data: ")):
            if i == n_chunks:
                return None
            if line != "data: [DONE]":
                (choice,) = json.loads(line.removeprefix("data: "))["choices"]
                choices.setdefault(choice["index"], []).append(choice)
    return choices


def answers_under_load(served, requests, n_clients):
    """A third of the time, a client first sends some other request and walks away from it."""

    def client(i):
        rng = random.Random(i)
        if rng.random() < 1 / 3:
            answer(served, *rng.choice(requests), n_chunks=rng.randrange(3))
        return answer(served, *requests[i])

    with ThreadPoolExecutor(n_clients) as clients:
        return list(clients.map(client, range(len(requests))))


def answers_alone(served, requests):
    return [answer(served, path, body | {"cache_prompt": False}) for path, body in requests]
