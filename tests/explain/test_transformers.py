from importlib.util import find_spec

import numpy as np
import pytest

from refengine import Context, Model
from refengine.oracle.compare.verdicts import nmse

pytestmark = [
    pytest.mark.real_model,
    pytest.mark.skipif(not find_spec("transformers"), reason="it needs the transformers extra"),
]

BASE_MODEL = "HuggingFaceTB/SmolLM2-135M"


def test_the_export_is_transformers_own_cache():
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    model = Model.load(BASE_MODEL, "f32")
    *prompt, last = model.tokenizer.encode("The quick brown fox jumps over the lazy dog. " * 6)
    ctx = Context(model, type_k="f32", type_v="f32")
    ctx.decode(prompt)
    exported = ctx.past_key_values()

    theirs = AutoModelForCausalLM.from_pretrained(BASE_MODEL, dtype=torch.float32)
    with torch.no_grad():
        layers = theirs(torch.tensor([prompt])).past_key_values.layers
        cache = DynamicCache([tuple(map(torch.from_numpy, pair)) for pair in exported])
        logits = theirs(torch.tensor([[last]]), past_key_values=cache).logits[0].numpy()
    errors = []
    for (keys, values), layer in zip(exported, layers, strict=True):
        assert (keys.shape, values.shape) == (layer.keys.shape, layer.values.shape)
        errors += [nmse(keys, layer.keys.numpy()), nmse(values, layer.values.numpy())]
    print(f"the largest NMSE is {max(errors):.1e}")
    assert np.max(errors) <= 1e-8 and nmse(logits, ctx.decode([last])) <= 1e-8
