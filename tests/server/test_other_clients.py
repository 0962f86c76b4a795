"""Programs that nobody here wrote for this server."""

import json
import subprocess
import sys

import pytest
from support.models import SMOLLM
from support.serving import Served

from refengine import Context, Generator, Model

QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a green banana"], "label": 0},
    {"text": "Two plus two equals", "choices": ["Zürich", "four"], "label": 1},
    {"text": "The sun rises in the", "choices": ["east", "teapot"], "label": 0},
]
TASK = """
task: local
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: text
doc_to_choice: choices
doc_to_target: label
metric_list: [{metric: acc}]
"""


@pytest.mark.witness
def test_lm_eval_gets_the_librarys_log_likelihoods(tmp_path):
    pytest.importorskip("lm_eval")
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    (tmp_path / "local.yaml").write_text(TASK)
    with Served(SMOLLM, "-q", "q8_0") as served:
        settings = f"model={SMOLLM},base_url={served.url}/v1/completions,num_concurrent=4"
        command = [sys.executable, "-m", "lm_eval", "--model", "local-completions"]
        command += ["--model_args", settings, "--tasks", "local", "--include_path", "."]
        subprocess.run([*command, "--log_samples", "-o", "out"], cwd=tmp_path, check=True)

    generator = Generator(Context(model := Model.load(SMOLLM, "q8_0")))
    (samples,) = tmp_path.glob("out/*/samples_local_*.jsonl")
    for question, line in zip(QUESTIONS, samples.read_text().splitlines(), strict=True):
        sample, n_asked = json.loads(line), len(model.tokenizer.encode(question["text"]))
        for choice, (theirs, _) in zip(question["choices"], sample["filtered_resps"], strict=True):
            (
                ours := generator.complete(f"{question['text']} {choice}", 0, prompt_logprobs=0)
            ).read()
            assert float(theirs) == sum(e.logprob for e in ours.prompt_logprobs[n_asked - 1 :])
        assert sample["acc"] == 1


@pytest.mark.slow
def test_our_own_audit_finds_nothing(cli, talking_model):
    with Served(talking_model, "-t", 1) as served:
        code, out, err = cli("audit", talking_model, "--url", served.url, "--cases", 10)
    assert code == 0 and "cannot tell" not in out, out + err
