"""Published models, run by their Hugging Face ids, against transformers."""

import pytest
from support.checkpoints import import_transformers

from refengine import Context, Generator, Model

PROMPT = "The capital of France, in 1789, was"


@pytest.mark.parametrize(
    ("name", "type", "n_predict"),
    [
        pytest.param("openai-community/gpt2", "f32", 32, marks=pytest.mark.real_model),
        pytest.param("openai-community/gpt2", "f16", 32, marks=pytest.mark.real_model),
        pytest.param(
            "HuggingFaceTB/SmolLM2-1.7B-Instruct", "f16", 16, marks=pytest.mark.large_model
        ),
    ],
)
def test_greedy_text(name, type, n_predict):
    transformers = import_transformers()
    model = Model.load(name, type)
    ours = Generator(Context(model, n_ctx=256)).complete(PROMPT, n_predict, temp=0).read()

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    original = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype="float32", use_kernels=False
    )
    prompt = tokenizer(PROMPT, return_tensors="pt")
    ids = original.generate(**prompt, do_sample=False, max_new_tokens=n_predict)[0]
    assert model.tokenizer.encode(PROMPT) == prompt.input_ids[0].tolist()
    assert ours and PROMPT + ours == tokenizer.decode(ids, skip_special_tokens=True)
