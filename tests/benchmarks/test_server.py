"""`refengine serve` beside upstream's llama-server. With -s this prints the table in the docs."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import httpx2 as httpx
import numpy as np
import pytest
from support.models import SMOLLM
from support.servers import llama_server
from support.serving import Served

from refengine import Model

pytestmark = [pytest.mark.benchmark, pytest.mark.real_model]

N_PROMPT, N_ANSWER, N_ROUNDS = 256, 64, 5


def time_to_first_token(http, url, prompt):
    body = {"prompt": prompt, "n_predict": N_ANSWER, "ignore_eos": True, "stream": True, "seed": 1}
    start, first = time.perf_counter(), None
    with http.stream("POST", f"{url}/completion", json=body) as response:
        for line in (each for each in response.iter_lines() if each.startswith("data: ")):
            first, last = first or time.perf_counter(), line
    timings = json.loads(last.removeprefix("data: "))["timings"]
    assert timings["predicted_n"] == N_ANSWER and timings["prompt_n"] >= N_PROMPT - 1
    return first - start


def one_round(http, url, prompts):
    """Generated tokens a second, over the whole time, and the mean time to a first token."""
    with ThreadPoolExecutor(len(prompts)) as clients:
        start = time.perf_counter()
        waits = list(clients.map(lambda prompt: time_to_first_token(http, url, prompt), prompts))
    return len(prompts) * N_ANSWER / (time.perf_counter() - start), np.mean(waits)


@pytest.mark.parametrize("type", ["q4_0", "q8_0"])
def test_beside_llama_server(type):
    flags = "-m", Model.load(SMOLLM, type).path, "-t", 2, "-np", 8, "-c", 8192
    rng = np.random.default_rng(0)
    with Served(*flags) as ours, llama_server(*flags, "--cache-ram", 0) as theirs:
        http = httpx.Client(timeout=300, trust_env=False)
        while http.get(f"{theirs}/health").status_code != 200:
            time.sleep(0.1)
        for n_clients in 1, 8:
            results = {ours.url: [], theirs: []}
            for _ in range(1 + N_ROUNDS):  # taking turns, after one round to warm up
                prompts = rng.integers(100, 40000, (n_clients, N_PROMPT)).tolist()
                for url, rounds in results.items():
                    rounds.append(one_round(http, url, prompts))
            (rate, wait), (their_rate, their_wait) = (
                map(median, zip(*rounds[1:], strict=True)) for rounds in results.values()
            )
            print(
                f"\n| {type.upper()} | {n_clients} | {rate:.0f} | {their_rate:.0f} | "
                f"{rate / their_rate:.2f} | {wait:.2f} s | {their_wait:.2f} s |"
            )
