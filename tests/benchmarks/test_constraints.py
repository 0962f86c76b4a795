"""What a constraint adds to the time of a token. With -s these print the figures in the docs."""

import json
import os
import time
from pathlib import Path
from statistics import mean, median

import pytest
from support.models import SMOLLM
from support.schemas import SCHEMAS

from refengine import Chat, Context, Generator, Model, Tokenizer
from refengine.text.constraints.constraint import constraint_from

pytestmark = [pytest.mark.benchmark, pytest.mark.real_model]


def test_time_a_token_with_a_schema():
    generator = Generator(Context(Model.load(SMOLLM, "q8_0"), n_ctx=1024, n_threads=2))

    def answer(n_predict, **options):
        completion = Chat(generator).say("Describe a friend in JSON.", n_predict, **options)
        completion.read()
        return completion.usage

    ratios = []
    for round in range(5):
        seconds = [0.0, 0.0]
        for schema in SCHEMAS:  # taking turns, with as many tokens each way
            held = answer(400, json_schema=schema, seed=round, ignore_eos=True)
            free = answer(held.n_generated, seed=round, ignore_eos=True)
            assert free.n_generated == held.n_generated
            seconds = [seconds[0] + held.generation_seconds, seconds[1] + free.generation_seconds]
        ratios.append(seconds[0] / seconds[1])
    print(f"with a schema, a token takes {median(ratios):.2f} times as long", sorted(ratios))


PROSE = " ".join(["She wrote the first program, for a machine that was never built."] * 6)
FRIENDS = [{"name": f"Friend {i}", "likes": ["tea", "long walks"], "age": 30 + i} for i in range(4)]
FUNCTION = "int add(int n){int sum = n*2;/* all of it */while(sum<100){sum = sum+step(n, 3);}}"
TEXTS = {
    "json": json.dumps({"name": "Ada", "born": 1815, "friends": FRIENDS, "life": PROSE}),
    "c": FUNCTION * 4,
    "arithmetic": "alpha+12*(beta-3)=gamma\n" * 8,
    "list": "- Buy some milk and a loaf of bread\n" * 10,
    "english": PROSE,
    'root ::= [^"]{0,2000}': PROSE,
}


@pytest.mark.parametrize("vocabulary", [SMOLLM, "models/ggml-vocab-qwen2.gguf"])
def test_cpu_time_of_a_grammar_for_each_token(vocabulary):
    if not (folder := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("LLAMA_CPP_SOURCE does not name llama.cpp's source; `make witness` fetches it")
    tokenizer = Tokenizer.load(SMOLLM if vocabulary == SMOLLM else Path(folder, vocabulary))
    for name, text in TEXTS.items():
        source = name if "::=" in name else Path(folder, "grammars", f"{name}.gbnf").read_text()
        start, times = time.process_time(), []
        constraint = constraint_from(tokenizer, None, None, source)
        print(f"{name}: {(time.process_time() - start) * 1e3:.0f} ms to prepare", end="; ")
        for token in tokenizer.encode(text, add_special=False):
            start = time.process_time()
            assert constraint.allowed()[token]
            constraint.accept(token)
            times.append((time.process_time() - start) * 1e3)
        print(f"a token takes {mean(times):.2f} ms, and at most {max(times):.0f}")
