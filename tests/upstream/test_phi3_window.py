"""Phi-3's sliding window, against transformers."""

import pytest
from support.checkpoints import SIZES, import_transformers, write_checkpoint

from refengine import Context, Model
from refengine.oracle.compare.verdicts import nmse
from refengine.weights.convert import convert_folder

pytestmark = pytest.mark.upstream

TOKENS = list(range(5, 450, 15))


def test_it_has_transformers_width_and_upstream_has_none(upstream, tmp_path):
    transformers = import_transformers()
    import torch

    write_checkpoint(tmp_path, "phi3", SIZES | {"sliding_window": 8}, {})
    convert_folder(tmp_path, path := tmp_path / "ours.gguf", "f32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="eager", use_kernels=False
    )
    expected = theirs(torch.tensor([TOKENS])).logits[0].detach().numpy()

    def logits(window, quirks=()):
        model = Model.load(path, kv_overrides={"phi3.attention.sliding_window": window})
        ctx = Context(model, type_k="f32", type_v="f32", n_threads=1, quirks=quirks)
        return ctx.decode(TOKENS, logits="all")

    assert Model.load(path).metadata["phi3.attention.sliding_window"] == 8
    assert [nmse(logits(window), expected) <= 1e-5 for window in (7, 8, 9)] == [False, True, False]
    upstreams = upstream.call("support.in_child:all_logits", path, TOKENS, "f32")
    assert nmse(logits(8, "window-ignored"), upstreams) <= 1e-5
