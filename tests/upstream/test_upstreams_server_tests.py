"""llama.cpp's tests of its server. Of those that it passes with our models, we pass nine in ten."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.models import SMOLLM

from refengine import Model

pytestmark = pytest.mark.witness

FILES = "completion chat_completion compat_anthropic compat_oai_responses embedding rerank".split()
MODELS = {
    "WRITER": (SMOLLM, "q8_0"),
    "ENCODER": ("sentence-transformers/all-MiniLM-L6-v2", None),
    "RERANKER": ("cross-encoder/ms-marco-MiniLM-L6-v2", None),
}
# The tests that only llama-server passes, each with the reason.
OTHERS = {
    "completion:cancel_request": "it needs --context-shift, and a server drops no text",
    "chat_completion:chat_template_assistant_prefill": "we join parts with one newline",
    "chat_completion:chat_template_continue_final_message_mutual_exclusion": "a template by name",
    "chat_completion:invalid_chat_completion_req": "we take two last messages of an assistant",
    "chat_completion:context_size_exceeded": "the error has OpenAI's type; cells are shared",
    "chat_completion:context_size_exceeded_stream": "likewise",
    "compat_anthropic:anthropic_tool_result_with_image": "an image is a 400, and not a 500",
    "compat_anthropic:anthropic_vision_format_accepted": "likewise",
    "compat_anthropic:anthropic_empty_messages": "no messages are an error, as at Anthropic",
    "compat_oai_responses:responses_stream_with_llama_telemetry": "a cut reply is not 'completed'",
    "embedding:embedding_mixed_input": "an empty text is an error, as at OpenAI",
    "embedding:embedding_error_prompt_too_long": "a long text is cut, as its checkpoint says",
    "rerank:rerank_skips_prompt_cache": "it reads llama-server's own log",
}


def passed_by(server, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {name: str(Model.load(*source).path) for name, source in MODELS.items()}
    environment |= {"LLAMA_SERVER_BIN_PATH": str(server), "LLAMA_SERVER_TEST_PORT_BASE": str(port)}
    environment["PYTHONPATH"] = os.pathsep.join([".", *map(os.path.abspath, sys.path)])
    report = folder / f"{server.name}.xml"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "support.upstreams_server_tests"]
    command += [f"--junitxml={report}", "--tb=short", *(f"unit/test_{name}.py" for name in FILES)]
    tests = Path(os.environ["LLAMA_CPP_SOURCE"], "tools/server/tests")
    subprocess.run(command, cwd=tests, env=os.environ | environment, stdout=subprocess.DEVNULL)
    cases = ElementTree.parse(report).iter("testcase")
    return {
        f"{case.get('classname')[10:]}:{case.get('name')[5:]}" for case in cases if not len(case)
    }


def test_we_pass_nine_in_ten(tmp_path):
    (ours := tmp_path / "ours").write_text(
        f'#!/bin/sh\nexec "{sys.executable}" -P -m refengine serve "$@"\n'
    )
    ours.chmod(0o755)
    theirs = passed_by(Path(os.environ["LLAMA_SERVER"]).absolute(), tmp_path)
    failed = theirs - passed_by(ours, tmp_path)
    print(f"of {len(theirs)} tests, we fail", *sorted(failed), sep="\n")
    assert len(theirs) > 100 and len(failed) <= len(theirs) // 10
    assert {name.partition("[")[0] for name in failed} <= OTHERS.keys()
