"""What a checkpoint's files say of its embeddings is honoured, or refused.

tests/upstream/test_embeddings.py compares the same settings with sentence-transformers itself.
"""

import itertools
import json

import numpy as np
import pytest
from support.encoders import (
    TOKENS,
    bert_tokenizer,
    converted,
    write_bert_folder,
    write_embedder_folder,
    write_modules,
    write_settings,
)
from support.serving import Served

from refengine import Context, Embedder, InvalidArgument, Model, ModelError

MODULE, SETTINGS = "sentence_bert_config", "config_sentence_transformers"
TOKENIZER, POOLING = "tokenizer_config", "1_Pooling/config"
PROMPTS = {"prompts": {"query": "the play: ", "document": ""}, "default_prompt_name": "query"}


def embedder_of(folder):
    return Embedder(Model.load(converted(folder)))


@pytest.fixture
def saved(tmp_path):
    return lambda files, **how: embedder_of(write_embedder_folder(tmp_path, files, **how))


@pytest.fixture(scope="module")
def plain(encoder):
    return Embedder(Model.load(encoder))


@pytest.mark.parametrize(
    ("files", "length"),
    [
        ({}, 96),
        ({TOKENIZER: {"model_max_length": 10**30}}, 96),
        ({TOKENIZER: {"model_max_length": 30}}, 30),
        ({TOKENIZER: {"model_max_length": 30}, MODULE: {"max_seq_length": 40}}, 40),
    ],
)
def test_a_long_text_is_cut_with_a_warning(saved, plain, files, length):
    embedder, fits = saved(files), "a " * (length - 2)
    message = f"input 1 has 102 tokens, .* max_seq_length of {length}, as are 1 more"
    with pytest.warns(UserWarning, match=message):
        vectors = embedder.embed([fits, "a " * 100, embedder.tokenize(fits + "b")])
    assert embedder.max_seq_length == length and (vectors == plain.embed(fits)).all()


def test_the_length_can_be_overridden(encoder):
    model = Model.load(encoder, kv_overrides={"refengine.embedding.max_seq_length": 20})
    embedder = Embedder(model)
    assert len(embedder.cut(embedder.tokenize("a " * 50))) == 20


def test_bare_ids_are_never_cut_and_n_ctx_still_refuses(saved, plain):
    embedder, ids = saved({MODULE: {"max_seq_length": 20}}), list(range(5, 50))
    assert np.array_equal(embedder.embed([ids]), plain.embed([ids]))
    with pytest.raises(InvalidArgument, match="17 tokens, and n_ctx is 16"):
        Embedder(embedder.model, n_ctx=16).embed("a " * 15)


@pytest.mark.parametrize(("side", "length"), [("right", 12), ("right", 13), ("left", 12)])
def test_a_pair_is_cut_as_the_tokenizers_library_cuts_it(saved, side, length):
    embedder = saved({TOKENIZER: {"model_max_length": length, "truncation_side": side}})
    theirs = bert_tokenizer()
    theirs.enable_truncation(length, direction=side)
    texts = [" ".join("abcdefghijklmnop"[:n]) for n in range(17)]
    for first, second in itertools.product(texts, [None, *texts]):
        assert embedder.cut(embedder.tokenize(first, second)) == theirs.encode(first, second).ids


def test_the_default_prompt_counts_and_another_can_be_named(saved, plain):
    embedder = saved({SETTINGS: PROMPTS})
    assert embedder.prompts == PROMPTS["prompts"]
    for name, text in (None, "the play: a"), ("query", "the play: a"), ("document", "a"), ("", "a"):
        assert np.array_equal(embedder.embed("a", prompt_name=name), plain.embed(text))
    assert embedder.tokenize("a", "b") == plain.tokenize("the play: a", "b")
    with pytest.raises(InvalidArgument, match=r"'passage' is not among .*: query, document"):
        embedder.embed("a", prompt_name="passage")
    with pytest.raises(InvalidArgument, match="token ids take no prompt_name"):
        embedder.embed([[5]], prompt_name="query")


def test_a_prompt_can_be_left_out_of_the_pooling(saved, plain):
    embedder = saved({SETTINGS: PROMPTS, POOLING: {"include_prompt": False}})
    x = Embedder(plain.model, "none").embed("the play: a cafe", normalize=False)
    assert embedder.embed("a cafe", normalize=False) == pytest.approx(x[4:].mean(0), abs=1e-6)


def test_a_vector_is_normalized_if_the_modules_say_so_and_then_cut(saved, plain):
    raw, unit = plain.embed("a", normalize=False), plain.embed("a")
    assert np.array_equal(saved({}, more=()).embed("a"), raw)
    assert np.array_equal(saved({}, more=()).embed("a", normalize=True), unit)
    embedder = saved({SETTINGS: {"truncate_dim": 9}})
    assert embedder.n_embd == 9 and np.array_equal(embedder.embed(["a"]), [unit[:9]])
    assert embedder.embed("a", normalize=True) == pytest.approx(raw[:9] / np.linalg.norm(raw[:9]))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, "cafe d ##i ##s ##p ##l ##a ##y"),
        ({TOKENIZER: {"do_lower_case": False}}, "Café d ##i ##s ##p ##l ##a ##y"),
        (
            {TOKENIZER: {"do_lower_case": False}, MODULE: {"do_lower_case": True}},
            "c ##a ##f ##é d ##i ##s ##p ##l ##a ##y",
        ),
        ({TOKENIZER: {"extra_special_tokens": ["play"]}}, "cafe d ##i ##s play"),
        ({"special_tokens_map": {"additional_special_tokens": ["play"]}}, "cafe d ##i ##s play"),
        (
            {TOKENIZER: {"added_tokens_decoder": {TOKENS.index("play"): {"content": "play"}}}},
            "cafe d ##i ##s play",
        ),
    ],
)
def test_the_tokenizers_settings_count(saved, files, expected):
    assert [TOKENS[id] for id in saved(files).tokenize("Café display")[1:-1]] == expected.split()


def test_a_cross_encoder_of_one_label_has_a_sigmoid_unless_it_says_otherwise(tmp_path):
    def score(name, files):
        folder = write_settings(write_bert_folder(tmp_path / name, n_labels=1), files)
        return embedder_of(folder).embed([[2, 9, 3, 10, 3]])[0, 0]

    identity = "torch.nn.modules.linear.Identity"
    logit = score("old", {"config": {"sbert_ce_default_activation_function": identity}})
    assert score("new", {"config": {"sentence_transformers": {"activation_fn": identity}}}) == logit
    assert score("usual", {}) == pytest.approx(1 / (1 + np.exp(-logit)))
    assert score("one type", {TOKENIZER: {"model_input_names": ["input_ids"]}}) != score("two", {})
    with pytest.raises(ModelError, match=r"activation torch\.nn\.Tanh"):
        score("tanh", {"config": {"sbert_ce_default_activation_function": "torch.nn.Tanh"}})


@pytest.mark.parametrize(
    ("file", "keys", "message"),
    [
        ("config", {"is_causal": True}, "is_causal"),
        (MODULE, {"query_length": 32}, "query_length"),
        (MODULE, {"tokenizer_args": {"do_lower_case": False}}, "tokenizer_args"),
        (MODULE, {"modality_config": {"message": {}}}, "modality_config.message"),
        (MODULE, {"a_new_key": 1}, "a_new_key"),
        (POOLING, {"pooling_mode_max_tokens": True}, "max_tokens and mean_tokens"),
        ("2_Normalize/config", {"module_input_name": "token_embeddings"}, "module_input_name"),
        (SETTINGS, {"model_type": "SparseEncoder"}, "model_type"),
        (SETTINGS, {"default_prompt_name": "missing"}, "default_prompt_name"),
        (TOKENIZER, {"split_special_tokens": True}, "split_special_tokens"),
        (TOKENIZER, {"tokenize_chinese_chars": False}, "tokenize_chinese_chars"),
        (TOKENIZER, {"tokenizer_class": "BertJapaneseTokenizer"}, "tokenizer_class"),
        (TOKENIZER, {"mask_token": "<mask>"}, "'<mask>' is not in"),
        (TOKENIZER, {"added_tokens_decoder": {9: {"content": "x", "normalized": True}}}, "'x' is"),
    ],
)
def test_what_we_lack_is_refused_by_name(saved, file, keys, message):
    with pytest.raises(ModelError, match=message):
        saved({file: keys})


def test_so_is_a_module_that_we_lack_or_one_out_of_place(saved):
    for more, message in ("Dense", "the module Dense"), ("Pooling", "Pooling, Pooling"):
        with pytest.raises(ModelError, match=message):
            saved({}, more=[more])


def test_a_decoder_has_its_pooling_prompt_and_length(hf_folder, talking_model):
    write_modules(hf_folder, {"pooling_mode": "mean"}, "Normalize")
    write_settings(hf_folder, {MODULE: {"max_seq_length": 12}, SETTINGS: PROMPTS})
    with pytest.warns(UserWarning, match="max_seq_length of 12"):
        vector = embedder_of(hf_folder).embed("abcdef")
    assert np.array_equal(
        vector, Embedder(Model.load(talking_model), "mean").embed("the play: abc")
    )


def test_a_decoder_with_a_dense_module_writes_text_but_never_embeds(hf_folder, cli):
    path = converted(write_modules(hf_folder, {"pooling_mode": "mean"}, "Dense"))
    model = Model.load(path)
    assert np.isfinite(Context(model).decode([5, 6])).all()
    for pooling in None, "mean":
        with pytest.raises(ModelError, match=r"computed: modules\.json: the module Dense"):
            Embedder(model, pooling)
    code, _, err = cli("serve", path, "--embeddings", "--port", 0)
    assert code == 2 and "the module Dense" in err


def test_the_command_and_the_server_follow_the_checkpoint_too(saved, plain, cli):
    path = saved({MODULE: {"max_seq_length": 12}, SETTINGS: PROMPTS}, more=()).model.path
    expected = plain.embed(["the play: a", "the play: " + "a " * 7, "a"], normalize=False)
    flags = "-p", "a", "--embd-output-format", "array"
    assert np.array_equal(np.float32(json.loads(cli("embed", path, *flags)[1])), expected[:1])
    _, out, _ = cli("embed", path, *flags, "--prompt-name", "document")
    assert np.array_equal(np.float32(json.loads(out)), expected[2:])

    with Served(path, "-t", 1) as served:
        answer = served.post("/v1/embeddings", input=["a", "a " * 30])
        assert np.array_equal([each["embedding"] for each in answer["data"]], expected[:2])
        assert [each.get("truncated_tokens") for each in answer["data"]] == [None, 23]
        assert answer["usage"]["prompt_tokens"] == 6 + 12

        for norm, size in (-1, 1), (1, np.abs(expected[2]).sum()), (2, np.linalg.norm(expected[2])):
            body = {"input": "a", "prompt_name": "document", "embd_normalize": norm}
            (data,) = served.post("/v1/embeddings", **body)["data"]
            assert data["embedding"] == pytest.approx(expected[2] / size, rel=1e-5)

        langchains = "check_embedding_ctx_length=False"
        for body, message in [
            ({"input": [[9, 10], [11]], "model": "any"}, langchains),
            ({"input": [9, 10], "model": "any"}, langchains),
            ({"input": "a", "embd_normalize": -2}, "embd_normalize"),
            ({"input": "a", "prompt_name": "passage"}, "prompt_name"),
        ]:
            response = served.http.post("/v1/embeddings", json=body)
            assert response.status_code == 400 and message in response.text
