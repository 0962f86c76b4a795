"""Embeddings of tiny models. tests/upstream/test_embeddings.py compares them with upstream's."""

import json
from functools import partial

import numpy as np
import pytest
from support.adapters import factors, write_adapter, write_tensors
from support.encoders import (
    N_HEAD,
    N_POSITIONS,
    WIDTH,
    bert_tokenizer,
    bert_weights,
    converted,
    write_bert_folder,
)
from support.models import rewritten
from tqdm import tqdm

from refengine import Context, Embedder, InvalidArgument, Model, ModelError
from refengine.oracle.compare.verdicts import nmse


def inputs_of(*lengths):
    return [[(7 * i * i + n) % 41 + 5 for i in range(n)] for n in lengths]


@pytest.fixture(scope="module")
def bert(encoder):
    return Model.load(encoder)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return Model.load(converted(write_bert_folder(tmp_path_factory.mktemp("rank"), n_labels=3)))


def by_the_paper(ids, types=0):
    """BERT in float64: each token's vector, and the classifier's scores."""
    weights = {name: np.float64(values) for name, values in bert_weights(3).items()}

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    rows = {"word": ids, "position": np.arange(len(ids)), "token_type": types}
    x = sum(weights[f"embeddings.{name}_embeddings.weight"][at] for name, at in rows.items())
    x = norm("embeddings", x)
    for layer in "encoder.layer.0", "encoder.layer.1":
        q, k, v = (
            linear(f"{layer}.attention.self.{part}", x).reshape(len(x), N_HEAD, -1)
            for part in ("query", "key", "value")
        )
        scores = np.exp(np.einsum("thd,shd->ths", q, k) / np.sqrt(q.shape[-1]))
        mixed = np.einsum("ths,shd->thd", scores / scores.sum(-1, keepdims=True), v)
        x += linear(f"{layer}.attention.output.dense", mixed.reshape(x.shape))
        x = norm(f"{layer}.attention.output", x)
        up = linear(f"{layer}.intermediate.dense", x)
        up *= (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3))) / 2
        x = norm(f"{layer}.output", x + linear(f"{layer}.output.dense", up))
    return x, linear("classifier", np.tanh(linear("pooler.dense", x[0])))


def test_bert_follows_its_paper(bert, reranker):
    (ids,) = inputs_of(N_POSITIONS)
    x, scores = by_the_paper(ids)
    for pooling, expected in {"none": x, "mean": x.mean(0), "cls": x[0], "last": x[-1]}.items():
        (found,) = Embedder(bert, pooling).embed([ids], normalize=False)
        assert found.dtype == np.float32 and found.shape == expected.shape
        assert nmse(found, expected) < 1e-6  # GELU is rounded to F16, as in upstream
    assert nmse(Embedder(reranker).embed([ids])[0], scores) < 1e-6


@pytest.mark.parametrize("query", ["the play", "the [SEP] play", ""])
def test_the_second_text_of_a_pair_has_the_second_token_type(reranker, query):
    theirs, embedder = bert_tokenizer().encode(query, "a cafe [SEP] [MASK]"), Embedder(reranker)
    ids = embedder.tokenize(query, "a cafe [SEP] [MASK]")
    assert ids == theirs.ids
    # Over only three scores, GELU's rounding reaches 2e-6.
    (scores,) = embedder.embed([ids])
    assert nmse(scores, by_the_paper(ids, theirs.type_ids)[1]) < 1e-5
    assert nmse(scores, by_the_paper(ids)[1]) > 1e-3


def test_so_it_has_in_bare_ids_and_in_a_file_without_our_keys(reranker, tmp_path):
    theirs = bert_tokenizer().encode("the play", "a cafe")
    expected = by_the_paper(theirs.ids, theirs.type_ids)[1]
    ours = [key for key in reranker.metadata if key.startswith("refengine.")]
    embedder = Embedder(Model.load(rewritten(reranker.path, tmp_path / "m.gguf", drop=ours)))
    for scores in embedder.embed([theirs.ids, embedder.tokenize("the play", "a cafe")]):
        assert nmse(scores, expected) < 1e-6
    with pytest.raises(InvalidArgument, match="97 tokens, and n_ctx is 96"):  # no length is named
        embedder.embed("a " * 95)


def test_one_text_has_one_token_type_even_if_it_spells_sep(bert, reranker):
    text = "the play [SEP] a cafe"
    x, scores = by_the_paper(bert_tokenizer().encode(text).ids)
    assert nmse(Embedder(bert, "none").embed(text, normalize=False), x) < 1e-6
    assert nmse(Embedder(reranker).embed(text), scores) < 1e-6


def test_a_decoders_vectors_are_those_that_its_logits_are_made_of(model):
    (ids,) = inputs_of(20)
    (x,) = Embedder(model, "none").embed([ids], normalize=False)
    name = "output.weight" if "output.weight" in model.file else "token_embd.weight"
    output = model.file.floats(name, model.n_vocab, x.shape[1])
    assert nmse(x @ output.T, Context(model).decode(ids, logits="all")) < 1e-12


def assert_the_same_alone(model, inputs, pooling="none", **options):
    together = Embedder(model, pooling, n_threads=2, **options).embed(inputs)
    alone = Embedder(model, pooling, n_threads=1, **options)
    for ids, found in zip(inputs, together, strict=True):
        assert alone.embed([ids])[0].tobytes() == found.tobytes()


def test_an_inputs_bits_do_not_depend_on_the_others(bert, reranker, model):
    inputs = inputs_of(1, 90, 2, 33, 96, 17, *[3] * 40, *range(70, 80))  # several groups
    for each, pooling in (bert, "none"), (bert, "mean"), (reranker, "rank"), (model, "mean"):
        assert_the_same_alone(each, inputs, pooling)


def test_nor_do_they_in_any_kind_of_memory(each_kind):
    assert_the_same_alone(each_kind.load()[0], inputs_of(1, 40, 7, 7), n_ctx=64)


def test_the_definitions_give_the_same_bits(bert):
    fast, spec = (Embedder(bert, kernels=name).embed(inputs_of(5, 19)) for name in ("fast", "spec"))
    assert fast.tobytes() == spec.tobytes()


def test_shapes_and_defaults(bert, reranker, model):
    facts = [
        (m.is_encoder, Embedder(m).pooling, Embedder(m).n_ctx) for m in (bert, reranker, model)
    ]
    assert facts == [(True, "mean", 96), (True, "rank", 96), (False, "last", 4096)]
    embedder = Embedder(bert, n_ctx=10**6)
    assert (embedder.n_ctx, embedder.n_embd, Embedder(reranker).n_embd) == (96, WIDTH, 3)
    assert embedder.embed([]).shape == (0, WIDTH)
    one, two = embedder.embed("the play"), embedder.embed(["the play", embedder.tokenize("the")])
    assert two.shape == (2, WIDTH) and np.array_equal(one, two[0])
    assert np.linalg.norm(two, axis=1) == pytest.approx([1, 1])
    assert Embedder(bert, "none").embed("the play").shape == (4, WIDTH)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["a", [9] * 97], "input 1 has 97 tokens, and n_ctx is 96"),
        ([""], "input 0 is empty"),
        ([[]], "input 0 is empty"),
        ([[1, 999]], "input 0: token ids must be from 0"),
        ([[-1]], "input 0: token ids must be from 0"),
        ([[1.5]], "input 0: "),
        (["\udc80"], "input 0: the text is not valid Unicode"),
        ([1, 2], "input 0 must be a str or a list of token ids, not int"),
        ([b"a"], "not bytes"),
        (None, "inputs must be a str or a list"),
    ],
)
def test_a_bad_input_is_named(bert, inputs, message):
    with pytest.raises(InvalidArgument, match=message):
        Embedder(bert).embed(inputs)


def test_a_decoder_takes_as_many_tokens_as_n_ctx_and_no_more(model):
    embedder = Embedder(model, n_ctx=600)
    assert embedder.embed(inputs_of(600, 3)).shape == (2, embedder.n_embd)
    with pytest.raises(InvalidArgument, match="601 tokens, and n_ctx is 600"):
        embedder.embed(inputs_of(601))


def test_bad_options_are_named(bert, model):
    for options in {"pooling": "max"}, {"n_ctx": -1}, {"n_threads": 0}, {"kernels": "gpu"}:
        for each in bert, model:
            with pytest.raises(InvalidArgument, match=next(iter(options))):
                Embedder(each, **options)
    with pytest.raises(ModelError, match="rank pooling needs a classifier"):
        Embedder(bert, "rank")


def test_an_encoder_has_no_context(bert):
    with pytest.raises(ModelError, match=r"bert is an encoder.*use Embedder"):
        Context(bert)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bert.attention.causal": True}, "causal attention"),
        ({"bert.pooling_type": 9}, "pooling type 9"),
        ({"bert.context_length": 97}, "position_embd.weight has shape"),
    ],
)
def test_what_cannot_be_computed_is_refused(encoder, tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        Embedder(Model.load(rewritten(encoder, tmp_path / "m.gguf", changes)))


@pytest.mark.parametrize(
    ("dropped", "message"), [("cls.weight", "lacks BERT's pooler"), ("token_types.weight", "relu")]
)
def test_a_classifier_that_llama_cpp_converts_wrongly_is_refused(
    reranker, tmp_path, dropped, message
):
    file = reranker.file
    kept = {n: file.floats(n, *file.shape(n)) for n in file.tensor_names() if n != dropped}
    metadata = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in file.metadata.items()}
    write_tensors(tmp_path / "m.gguf", metadata, kept)
    with pytest.raises(ModelError, match=message):
        Embedder(Model.load(tmp_path / "m.gguf"))


def test_a_decoders_file_decides_its_pooling_and_must_be_causal(talking_model, tmp_path):
    path = rewritten(talking_model, tmp_path / "mean.gguf", {"llama.pooling_type": 1})
    assert Embedder(Model.load(path)).pooling == "mean"
    path = rewritten(path, tmp_path / "both.gguf", {"llama.attention.causal": False})
    with pytest.raises(ModelError, match="attention that is not causal"):
        Embedder(Model.load(path))


def test_the_command_scores_pairs_and_reports_a_cut(cli, reranker):
    lines = "the play\ta cafe\nthe play\t" + "a " * 100
    code, out, err = cli("embed", reranker.path, "-p", lines, "--embd-output-format", "array")
    pairs = [("the play", "a cafe"), ("the play", "a " * 91)]
    expected = [by_the_paper(e.ids, e.type_ids)[1] for e in bert_tokenizer().encode_batch(pairs)]
    assert code == 0 and nmse(np.array(json.loads(out)), np.array(expected)) < 1e-6
    assert "input 1 has 105 tokens, and is cut to the model's max_seq_length of 96" in err


def test_the_command_takes_adapters_and_overrides(cli, bert, tmp_path):
    lora = tmp_path / "lora.gguf"
    write_adapter(lora, bert, factors(bert, ["blk.0.attn_v.weight"]))
    flags = "--lora", lora, "--override-kv", "bert.pooling_type=int:2", "--embd-normalize", -1
    code, out, _ = cli("embed", bert.path, "-p", "the play", *flags, "--embd-output-format", "raw")
    adapted, plain = (
        Embedder(each, "cls").embed("the play", normalize=False)
        for each in (Model.load(bert.path, lora=lora), bert)
    )
    assert code == 0 and np.array_equal(np.float32(out.split()), adapted)
    assert not np.array_equal(adapted, plain)


def test_an_encoder_pauses_after_each_layer_and_others_can_use_it_meanwhile(bert):
    embedder, inputs = Embedder(bert), inputs_of(30, 7)
    steps = embedder.in_steps(embedder.checked(inputs), None)
    assert next(steps) == []
    expected = embedder.embed(inputs[::-1])[::-1]
    (vectors,) = steps
    assert np.array_equal(vectors, expected)


def test_a_decoders_steps_shrink_with_depth_and_change_no_bit(model, monkeypatch):
    embedder, inputs = Embedder(model, "none", n_ctx=2048), inputs_of(1500, 100, 100)
    sizes, evaluate = [], Context.evaluate

    def counting(ctx, batch, **how):
        sizes.append(len(batch))
        return evaluate(ctx, batch, **how)

    monkeypatch.setattr(Context, "evaluate", counting)
    expected = embedder.embed(inputs)
    assert sizes == [512, 512, 476, 200]
    sizes.clear()
    found = [x for done in embedder.in_steps(embedder.checked(inputs), None) for x in done]
    assert [x.tobytes() for x in found] == [x.tobytes() for x in expected]
    assert sizes[0] == 128 > sizes[1] and sizes[-4] == 32 and sizes[-2:] == [100, 100]


def test_embedders_and_contexts_can_share_threads(bert, model):
    ctx, inputs = Context(model, n_threads=2), inputs_of(20)
    for each in bert, model:
        sharing = Embedder(each, kernels=Embedder(bert, kernels=ctx.kernels).kernels)
        assert sharing.kernels.pool is ctx.kernels.pool
        assert np.array_equal(sharing.embed(inputs), Embedder(each).embed(inputs))


def test_progress_is_counted_in_tokens(bert, model):
    for embedder, lengths, expected in [
        (Embedder(model, n_ctx=1024), (600, 5), [512, 600, 605]),
        (Embedder(bert), [40] * 3, [80, 120]),
    ]:
        calls = []
        embedder.embed(inputs_of(*lengths), on_progress=lambda *n, to=calls: to.append(n))
        assert calls == [(done, sum(lengths)) for done in expected]


def test_the_command_shows_progress_only_on_a_terminal(cli, encoder, monkeypatch):
    code, out, err = cli("embed", encoder, "-p", "a\na a")
    assert (code, err) == (0, "")
    monkeypatch.setattr("refengine.cli.embed.progress", partial(tqdm, mininterval=0))
    _, same, err = cli("embed", encoder, "-p", "a\na a")
    assert same == out and "7/7" in err
