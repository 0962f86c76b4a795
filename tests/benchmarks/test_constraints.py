"""What a schema adds to the time of a token. With -s this prints the figure in the docs."""

from statistics import median

import pytest
from support.models import SMOLLM
from support.schemas import SCHEMAS

from refengine import Chat, Context, Generator, Model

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
