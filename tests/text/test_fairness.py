"""No request holds up another for long, and none loses its cache while there is room."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from refengine import Chat, Context, Generator, Request
from refengine.oracle.tiny.model import TinyModel
from refengine.text.shares import FEWEST, SHORT_STEP

GREEDY = {"temp": 0}


def tokens(seed, n):
    return np.random.default_rng(seed).integers(0, 32, n).tolist()


def served(model, n_ctx=4096, n_seq_max=4):
    ctx = Context(model, n_ctx, n_seq_max=n_seq_max, kv_unified=True)
    return Generator(ctx, short_steps=True)


def run(scheduler, job):
    for n in range(10_000):
        if job.finish_reason:
            return n
        scheduler.step()
    raise AssertionError("it does not end")


@pytest.mark.parametrize("n_ctx", [4096, 256])  # in the smaller, the cells run out too
def test_a_group_gives_up_a_sequence_and_its_answers_stay_the_same(model, n_ctx):
    scheduler = served(model, n_ctx).scheduler
    requests = [Request(tokens(i, 20), 100, sampling=GREEDY, group="many") for i in range(6)]
    many = [scheduler.submit(request) for request in requests]
    for _ in range(60):
        scheduler.step()
    assert run(scheduler, scheduler.submit(Request(tokens(9, 20), 1))) <= 3
    for job, request in zip(many, requests, strict=True):
        run(scheduler, job)
        alone = served(model).scheduler
        run(alone, expected := alone.submit(request))
        assert job.output == expected.output


def test_requests_of_no_group_wait_their_turn(model):
    scheduler = served(model, n_seq_max=2).scheduler
    jobs = [scheduler.submit(Request([i], 9)) for i in range(3)]
    for _ in range(5):
        scheduler.step()
    assert [len(job.output) for job in jobs] == [5, 5, 0]


def test_steps_get_shorter_as_attention_costs_more(model):
    scheduler, sizes = served(model).scheduler, []
    job = scheduler.submit(Request(tokens(0, 3000), 1))
    while job.n_decoded < 2500:
        before = job.n_decoded
        scheduler.step()
        sizes.append(job.n_decoded - before)
    assert sizes == sorted(sizes, reverse=True) and (sizes[0], sizes[-1]) == (SHORT_STEP, FEWEST)


def test_a_short_prompt_shares_its_step_with_little(model):
    scheduler = served(model).scheduler
    long, short = (scheduler.submit(Request(tokens(n, n), 1)) for n in (3000, 30))
    scheduler.step()
    assert short.finish_reason and long.n_decoded == FEWEST


def test_a_short_prompt_does_not_wait_to_share_with_one_that_is_waiting_itself(model):
    scheduler, system = served(model, 8192).scheduler, tokens(0, 100)
    for prompt in tokens(1, 2000), system + tokens(2, 2000):
        scheduler.submit(Request(prompt, 1))
    assert run(scheduler, scheduler.submit(Request([*system, 1, 2], 1))) == 1


def test_others_go_on_while_one_samples(model):
    def slowly(_, logits):
        assert may_go_on.wait(60)
        return logits

    scheduler, may_go_on = served(model).scheduler, threading.Event()
    request = Request([1, 2], 8, sampling=GREEDY)
    with ThreadPoolExecutor(1) as thread:
        slow = scheduler.submit(replace(request, logits_processor=slowly, sampled_in=thread))
        run(scheduler, other := scheduler.submit(request))
        assert len(other.output) == 8 and not slow.output
        may_go_on.set()
        run(scheduler, slow)
    assert slow.output == other.output


# --- An agent's cache

# Like Qwen3.5's, it keeps the reasoning of only those answers that follow the user's last message.
FORGETFUL = (
    "{% set last = namespace(at=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set last.at = loop.index %}{% endif %}{% endfor %}"
    "{% for tool in tools %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' and loop.index > last.at %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<assistant><think>{% endif %}"
)
READ = {"name": "read", "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}}}
SYSTEM = {"role": "system", "content": "Work with care. " * 30}


@pytest.fixture(scope="module")
def hybrid():
    return TinyModel(architecture="qwen35").with_vocabulary().load()[0]


def usage_of(generator, messages, template=FORGETFUL, **settings):
    (reply := Chat(generator, messages=messages, template=template, **settings).reply(3)).read()
    return reply.usage


@pytest.mark.parametrize("name", [None, pytest.param("Qwen3.5-4B", marks=pytest.mark.witness)])
def test_each_step_of_an_agent_decodes_only_what_is_new(hybrid, name):
    settings = {"tools": [{"type": "function", "function": READ}]}
    if name:
        folder = Path(os.environ["LLAMA_CPP_SOURCE"], "models/templates")
        settings["template"] = (folder / f"{name}.jinja").read_text()
    generator = served(hybrid, 2**15)
    messages = [SYSTEM, {"role": "user", "content": "Read them all, one after another."}]
    n_before = n_opening = usage_of(generator, messages, **settings).n_decoded
    for step in range(20):
        call = {"id": f"call{step}", "function": {"name": "read", "arguments": {"n": step}}}
        messages.append({"role": "assistant", "reasoning_content": "Next.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "line " * 70})
        usage = usage_of(generator, messages, **settings)
        assert usage.n_reused >= n_before - 1
        n_before = usage.n_reused + usage.n_decoded

    messages += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Why?"}]
    n_reused = usage_of(generator, messages, **settings).n_reused
    print(f"the opening has {n_opening} tokens, the run {n_before}, and {n_reused} are reused")
    assert n_reused >= n_opening - len("<think>\n")
    other = usage_of(generator, [SYSTEM, {"role": "user", "content": "Hi"}], **settings)
    assert other.n_decoded < len("Hi<|im_end|>\n<|im_start|>assistant\n<think>\n") + 2


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
@pytest.mark.parametrize("n_users", [2, 4])
def test_users_who_share_a_system_prompt_each_keep_their_conversation(architecture, n_users):
    generator = served(TinyModel(architecture=architecture).with_vocabulary().load()[0])
    chats, n_before = [[SYSTEM] for _ in range(n_users)], [0] * n_users
    for turn in range(4):
        for user in np.random.default_rng(turn).permutation(n_users).tolist():
            chats[user].append({"role": "user", "content": f"{user}?"})
            usage = usage_of(generator, chats[user])
            assert usage.n_reused >= n_before[user] - len("<think>")
            n_before[user] = usage.n_reused + usage.n_decoded
            chats[user].append({"role": "assistant", "content": "Yes."})


def test_a_short_prompts_conversation_stays_on_disk_beside_another(model, tmp_path):
    generator = Generator(Context(model, 256), cache_dir=tmp_path)
    for prompt in tokens(0, 5), tokens(1, 70):
        run(generator.scheduler, generator.scheduler.submit(Request(prompt, 70, ignore_eos=True)))
    generator.save_conversations()
    assert len(list(tmp_path.iterdir())) == 2
