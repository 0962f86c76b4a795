"""Embeddings, against the running library and against sentence-transformers."""

import dataclasses
import inspect
import json
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import import_transformers
from support.encoders import (
    TOKENS,
    converted,
    write_bert_folder,
    write_embedder_folder,
    write_settings,
)

from refengine import Embedder, Model
from refengine.oracle.compare.verdicts import nmse
from refengine.weights import hf_bert, hf_modules

# [SEP], which is 3, only ends an input: upstream would give a second text the first token type.
INPUTS = [[2, 9, 30, 3], [2, 3], [(7 * i * i + 5) % 37 + 4 for i in range(60)]]
SPEECH = (Path(__file__).parent / "gettysburg.txt").read_text()
SHORT = SPEECH.split(".")[:6]
SHORT += ["Ünïcödé, 中文 and 한국어!", "x" * 120, "I ❤️ caches\tand\n\nkernels", "[MASK] it's 3.14"]
SHORT += ["A title [SEP] its abstract", "  [CLS] [sep] [PAD] "]
LONG = [SPEECH + SPEECH[:550], SPEECH * 3]  # about 420 and 1,000 tokens
QUESTION = "How many people live in Berlin?"
ANSWERS = [  # from the model card of cross-encoder/ms-marco-MiniLM-L6-v2
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
    "kilometers.",
    "Berlin is well known for its museums.",
]
SHORT_PAIRS = [(QUESTION, each) for each in ANSWERS + SHORT] + [("a [SEP] b", "c")]
LONG_PAIRS = [(QUESTION, LONG[1]), (LONG[1], QUESTION), tuple(LONG), (LONG[0], LONG[0])]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

pytestmark = pytest.mark.filterwarnings("ignore:.*is cut to the model's max_seq_length")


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


@pytest.mark.real_model
def test_a_real_encoder_stops_at_its_max_seq_length():
    embedder = Embedder(Model.load("sentence-transformers/all-MiniLM-L6-v2", "f32"))
    ids = embedder.tokenize(LONG[0])
    with pytest.warns(UserWarning, match="is cut to the model's max_seq_length of 256"):
        vector = embedder.embed(LONG[0])
    assert np.array_equal(vector, embedder.embed([ids[:255] + ids[-1:]])[0])


@pytest.mark.real_model
def test_a_real_reranker_gives_the_scores_of_its_model_card():
    embedder = Embedder(Model.load(RERANKER))
    scores = embedder.embed([embedder.tokenize(QUESTION, each) for each in ANSWERS])
    assert scores[:, 0] == pytest.approx([8.61, -4.32], abs=0.01)


@pytest.fixture
def library():
    import_transformers()
    return pytest.importorskip("sentence_transformers")


def embedded(embedder, inputs):
    return embedder.embed([x if isinstance(x, str) else embedder.tokenize(*x) for x in inputs])


@pytest.mark.witness
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_real_encoders_match_sentence_transformers(library, name):
    theirs = library.SentenceTransformer(name, device="cpu")
    kinds = {"short": SHORT, "long": LONG, "short pairs": SHORT_PAIRS, "long pairs": LONG_PAIRS}
    for kind, inputs in kinds.items():
        expected, cosines = theirs.encode(inputs), {}
        for type in "f32", "f16", "q8_0":
            ours = embedded(Embedder(Model.load(name, type)), inputs)
            cosines[type] = (np.float64(ours) * expected).sum(axis=1).min()
        print(name, kind, "lowest cosine:", *(f"{type} {c:.7f}" for type, c in cosines.items()))
        assert cosines["f32"] > 0.9999


@pytest.mark.witness
def test_a_real_reranker_matches_sentence_transformers(library):
    theirs = library.CrossEncoder(RERANKER, device="cpu")
    for kind, pairs in {"short": SHORT_PAIRS, "long": LONG_PAIRS}.items():
        expected, errors = theirs.predict(pairs), {}
        for type in "f32", "f16", "q8_0":
            ours = embedded(Embedder(Model.load(RERANKER, type)), pairs)
            errors[type] = np.abs(ours[:, 0] - expected).max()
        print(RERANKER, kind, "largest error:", *(f"{type} {e:.4f}" for type, e in errors.items()))
        assert errors["f32"] < 0.02


PROMPTS = {"prompts": {"query": "the play: "}, "default_prompt_name": "query"}
FAST = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}
ADDED = {"content": "play", "special": False, "normalized": False}
TINY_TEXTS = ["The Café [SEP] playing", "display", "a b c D É " * 30]


@pytest.mark.witness
@pytest.mark.parametrize(
    "files",
    [
        {},
        {"sentence_bert_config": {"max_seq_length": 21}},
        {"tokenizer_config": {"model_max_length": 30, "truncation_side": "left"}},
        {"tokenizer_config": {"do_lower_case": False}},
        {"tokenizer_config": {"strip_accents": False}},
        {"tokenizer_config": {"do_lower_case": False, "strip_accents": True, **FAST}},
        {"tokenizer_config": {"added_tokens_decoder": {TOKENS.index("play"): ADDED}}},
        {"tokenizer_config": {"extra_special_tokens": ["play"], "sep_token": "[MASK]"}},
        {
            "tokenizer_config": {"do_lower_case": False},
            "sentence_bert_config": {"do_lower_case": True},
        },
        {"tokenizer_config": {}, "special_tokens_map": {"additional_special_tokens": ["play"]}},
        {"config_sentence_transformers": PROMPTS | {"truncate_dim": 9}},
        {"config_sentence_transformers": PROMPTS, "1_Pooling/config": {"include_prompt": False}},
        {
            "config_sentence_transformers": PROMPTS,
            "1_Pooling/config": {"include_prompt": False, "pooling_mode": "cls"},
        },
    ],
    ids=json.dumps,
)
@pytest.mark.parametrize("more", [(), ("Normalize",)])
def test_each_setting_means_what_it_does_in_sentence_transformers(library, tmp_path, files, more):
    folder = write_embedder_folder(tmp_path, files, more)
    theirs = library.SentenceTransformer(str(folder), device="cpu")
    theirs.save(str(tmp_path / "saved"))  # in the library's newest layout
    # That turns the module's do_lower_case into a sequence of normalizers, which we refuse.
    for each in [folder] if theirs[0].do_lower_case else [folder, tmp_path / "saved"]:
        expected = library.SentenceTransformer(str(each), device="cpu").encode(TINY_TEXTS)
        assert nmse(Embedder(Model.load(converted(each))).embed(TINY_TEXTS), expected) < 1e-6


@pytest.mark.witness
@pytest.mark.parametrize(
    "files",
    [
        {},
        {"config": {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}},
        {"tokenizer_config": {"model_max_length": 30, "truncation_side": "left"}},
        {"tokenizer_config": {"model_input_names": ["input_ids", "attention_mask"]}},
        {"tokenizer_config": FAST},
    ],
    ids=json.dumps,
)
def test_and_so_for_a_cross_encoder(library, tmp_path, files):
    folder = write_settings(write_bert_folder(tmp_path, n_labels=1), files)
    pairs = [(first, second) for first in TINY_TEXTS for second in TINY_TEXTS]
    theirs = library.CrossEncoder(str(folder), device="cpu")
    theirs.save(str(tmp_path / "saved"))
    for each in folder, tmp_path / "saved":
        ours = embedded(Embedder(Model.load(converted(each))), pairs)
        assert nmse(ours[:, 0], theirs.predict(pairs)) < 1e-6


def unclassed(keys, ours, without_effect):
    """The keys that are neither a field of ours, which honours or refuses each, nor harmless."""
    return set(keys) - set(ours.model_fields) - set(without_effect.split())


@pytest.mark.upstream
def test_every_key_that_transformers_reads_for_bert_is_classed():
    transformers = import_transformers()
    keys = [field.name for field in dataclasses.fields(transformers.BertConfig)]
    without_effect = """attention_probs_dropout_prob chunk_size_feed_forward classifier_dropout
        dtype hidden_dropout_prob initializer_range is_encoder_decoder label2id
        output_hidden_states pad_token_id problem_type return_dict transformers_version use_cache"""
    assert not unclassed(keys, hf_bert.Bert, without_effect)
    keys = inspect.signature(transformers.BertTokenizer.__init__).parameters
    assert not unclassed(keys, hf_bert.WordPieceSettings, "self vocab kwargs")


@pytest.mark.witness
def test_every_key_that_sentence_transformers_reads_is_classed(library, tmp_path):
    theirs = library.SentenceTransformer(
        str(write_embedder_folder(tmp_path / "one")), device="cpu", truncate_dim=9
    )
    ours = hf_modules.TransformerModule, hf_modules.PoolingModule, hf_modules.NormalizeModule
    for module, fields in zip(theirs, ours, strict=True):
        keys = inspect.signature(module.__init__).parameters
        assert not unclassed(keys, fields, "model_name_or_path")
    reranker = library.CrossEncoder(str(write_bert_folder(tmp_path / "two", 1)), device="cpu")
    for model in theirs, reranker:
        model.save(str(tmp_path / "saved"))
        keys = json.loads((tmp_path / "saved" / "config_sentence_transformers.json").read_text())
        assert not unclassed(keys, hf_modules.ModelSettings, "__version__ similarity_fn_name")
