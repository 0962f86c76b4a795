"""Embeddings, against the running library and against sentence-transformers."""

from pathlib import Path

import numpy as np
import pytest
from support.encoders import converted, write_bert_folder

from refengine import Embedder, Model
from refengine.oracle.compare.verdicts import nmse

INPUTS = [[2, 9, 30, 3], [2, 3], [(7 * i * i + 5) % 37 for i in range(60)]]
TEXTS = (Path(__file__).parent / "gettysburg.txt").read_text().split(".")[:6]
TEXTS += ["Ünïcödé, 中文 and 한국어!", "x" * 120, "I ❤️ caches\tand\n\nkernels", "[MASK] it's 3.14"]


def check(upstream, path, pooling, bound):
    theirs = upstream.call("support.encoders:upstreams_embeddings", path, INPUTS, pooling)
    ours = Embedder(Model.load(path), pooling).embed(INPUTS, normalize=False)
    assert nmse(np.vstack(ours), np.vstack(theirs)) < bound


@pytest.mark.upstream
@pytest.mark.parametrize("pooling", ["none", "mean", "cls", "last"])
def test_each_pooling_is_upstreams(upstream, encoder, talking_model, pooling):
    # GELU's table and the decoder's F16 cache both round, so the bound is that of an F16 cache.
    check(upstream, encoder, pooling, 1e-6)
    check(upstream, talking_model, pooling, 1e-6)


@pytest.mark.upstream
def test_a_rerankers_scores_are_upstreams(upstream, tmp_path):
    check(upstream, converted(write_bert_folder(tmp_path, n_labels=2)), "rank", 1e-6)


@pytest.mark.real_model
def test_a_real_encoder_knows_what_is_alike():
    embedder = Embedder(Model.load("sentence-transformers/all-MiniLM-L6-v2", "f32"))
    cat, kitten, tax = embedder.embed(["A cat sleeps.", "The kitten is napping.", "Taxes are due."])
    assert embedder.pooling == "mean" and cat @ kitten > 0.5 > 0.1 > cat @ tax


@pytest.mark.witness
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_real_encoders_match_sentence_transformers(name):
    theirs = pytest.importorskip("sentence_transformers").SentenceTransformer(name, device="cpu")
    expected = theirs.encode(TEXTS, normalize_embeddings=True)
    cosines = {}
    for type in "f32", "f16", "q8_0":
        ours = Embedder(Model.load(name, type)).embed(TEXTS)
        cosines[type] = (np.float64(ours) * expected).sum(axis=1).min()
    print(name, "lowest cosine:", *(f"{type} {value:.7f}" for type, value in cosines.items()))
    assert cosines["f32"] > 0.9999
