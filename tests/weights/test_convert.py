import json
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import sentencepiece
from safetensors.numpy import save_file
from support.checkpoints import TEXT, write_sentencepiece
from support.models import hf_weights, write_hf_folder

from refengine import Context, Model, ModelError, Tokenizer
from refengine.oracle.compare.verdicts import nmse
from refengine.weights.convert import convert_folder
from refengine.weights.gguf_file import GgufFile

TOKENS = list(range(3, 40))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("refengine.system.kept_files.cache_folder", lambda: tmp_path / "cache")


def transformers_logits(frequencies):
    """The llama forward pass as transformers defines it, in float64."""
    w = {name.removesuffix(".weight"): np.float64(value) for name, value in hf_weights().items()}
    angles = np.tile(np.outer(range(len(TOKENS)), frequencies), 2)[:, None]

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[name]

    def rope(x):
        x = x.reshape(len(x), -1, 32)
        return x * np.cos(angles) + np.concatenate([-x[..., 16:], x[..., :16]], -1) * np.sin(angles)

    x = w["model.embed_tokens"][TOKENS]
    for layer in "model.layers.0", "model.layers.1":
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (h @ w[f"{layer}.self_attn.{name}_proj"].T for name in "qkv")
        odds = np.tril(np.exp(np.einsum("thd,sd->hts", rope(q), rope(k)[:, 0]) / np.sqrt(32)))
        mixed = np.concatenate(odds / odds.sum(-1, keepdims=True) @ v, axis=-1)
        x = x + mixed @ w[f"{layer}.self_attn.o_proj"].T
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (h @ w[f"{layer}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"{layer}.mlp.down_proj"].T
    return norm(x, "model.norm") @ w["model.embed_tokens"].T


PLAIN = 10000.0 ** -(np.arange(16) / 16)
SMOOTH = np.clip((64 * PLAIN / (2 * np.pi) - 1) / 3, 0, 1)
LLAMA3 = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("config", "frequencies"),
    [
        ({"rope_scaling": None}, PLAIN),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 100}}, np.sqrt(PLAIN)),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, PLAIN / 2),
        ({"rope_parameters": {}, "rope_scaling": {"type": "linear", "factor": 2}}, PLAIN / 2),
        ({"rope_scaling": LLAMA3}, (1 - SMOOTH) * PLAIN / 8 + SMOOTH * PLAIN),
    ],
)
def test_a_converted_model_computes_what_the_original_defines(tmp_path, config, frequencies):
    model = Model.load(write_hf_folder(tmp_path / "hf", **config), quantize="f32")
    logits = Context(model, type_k="f32", type_v="f32").decode(TOKENS, logits="all")
    assert nmse(logits, transformers_logits(frequencies)) < 1e-10


def test_the_result_is_kept_until_the_source_changes(hf_folder):
    first = Model.load(hf_folder, "q8_0").path
    made = first.stat().st_mtime_ns
    assert Model.load(str(hf_folder), "Q8_0").path.stat().st_mtime_ns == made
    assert Model.load(hf_folder).path != first
    write_hf_folder(hf_folder, rope_theta=5.0)
    assert Model.load(hf_folder, "q8_0").metadata["llama.rope.freq_base"] == 5


def test_the_output_matrix_keeps_eight_bits_and_norms_stay_f32(hf_folder):
    file = GgufFile(Model.load(hf_folder, "q4_0").path)
    names = "token_embd.weight", "blk.0.ffn_up.weight", "output_norm.weight"
    assert [file.tensor(n, *file.shape(n)).format.name for n in names] == ["q8_0", "q4_0", "f32"]


def test_bfloat16_shards_without_a_tokenizer(hf_folder):
    weights = [(name, value.astype(ml_dtypes.bfloat16)) for name, value in hf_weights().items()]
    for name in "model.safetensors", "tokenizer.json":
        (hf_folder / name).unlink()
    for i in 0, 1:
        save_file(dict(weights[i::2]), hf_folder / f"model-0000{i + 1}-of-00002.safetensors")
    model = Model.load(hf_folder)
    assert nmse(Context(model).decode(TOKENS, logits="all"), transformers_logits(PLAIN)) < 1e-3
    with pytest.raises(ModelError, match="no vocabulary"):
        model.tokenizer.encode("hello")


def edit_tokenizer(folder, **changes):
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "config.json: No such file"),
        (lambda f: (f / "config.json").write_text("{"), "config.json: not JSON"),
        (lambda f: write_hf_folder(f, model_type="t5"), "model_type 't5' cannot be converted"),
        (lambda f: write_hf_folder(f, model_type="qwen2", use_sliding_window=True), "use_sliding"),
        (
            lambda f: write_hf_folder(f, model_type="smollm3", no_rope_layers=[0, 1]),
            "no_rope_layers",
        ),
        (lambda f: write_hf_folder(f, model_type="phi3", rope_scaling={"type": "su"}), "16 values"),
        (lambda f: write_hf_folder(f, model_type="gemma3", text_config=[1]), "must be objects"),
        (lambda f: edit_tokenizer(f, normalizer={"type": "Lowercase"}), "normalizer Lowercase"),
        (lambda f: write_hf_folder(f, rope_scaling={"type": "dynamic"}), "found 'dynamic'"),
        (lambda f: write_hf_folder(f, hidden_size=32), "embed_tokens.weight is .* not floats of"),
        (lambda f: write_hf_folder(f, num_hidden_layers=3), "layers.2.* is missing"),
        (lambda f: write_hf_folder(f, num_hidden_layers=1), "does not account for"),
        (lambda f: (f / "model.safetensors").unlink(), "no model.safetensors"),
        (lambda f: (f / "model.safetensors").write_bytes(b"x" * 99), "not a safetensors file"),
        (lambda f: edit_tokenizer(f, pre_tokenizer={"type": "Metaspace"}), "Metaspace"),
    ],
)
def test_a_bad_folder_is_named_and_the_target_is_untouched(hf_folder, tmp_path, damage, message):
    target = tmp_path / "out.gguf"
    target.write_text("precious")
    damage(hf_folder)
    with pytest.raises(ModelError, match=message):
        convert_folder(hf_folder, target, "q4_0")
    assert target.read_text() == "precious"


def test_an_interrupted_conversion_leaves_no_file(hf_folder, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("gguf.GGUFWriter.write_tensor_data", interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert_folder(hf_folder, tmp_path / "out.gguf", "q4_0")
    assert list(tmp_path.iterdir()) == [hf_folder]


@pytest.mark.parametrize("scale", [1, 2])
def test_a_tied_head_is_kept_if_it_differs(hf_folder, scale):
    weights = hf_weights()
    weights["lm_head.weight"] = scale * weights["model.embed_tokens.weight"]
    save_file(weights, hf_folder / "model.safetensors")
    model = Model.load(hf_folder, "f32")
    logits = Context(model, type_k="f32", type_v="f32").decode(TOKENS, logits="all")
    assert nmse(logits, scale * transformers_logits(PLAIN)) < 1e-10
    assert ("output.weight" in GgufFile(model.path)) == (scale != 1)


def test_of_named_templates_the_default_is_the_models(hf_folder):
    named = [{"name": "tool use", "template": "T"}, {"name": "default", "template": "D"}]
    (hf_folder / "chat_template.jinja").unlink()
    (hf_folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    metadata = Model.load(hf_folder).metadata
    assert metadata["tokenizer.chat_template"] == "D"
    assert metadata["tokenizer.chat_template.tool_use"] == "T"


@pytest.mark.parametrize(
    ("text", "is_control"), [("<|x|>", True), ("<unused7>", True), ("<think>", False)]
)
def test_an_added_token_that_is_not_marked_special(hf_folder, text, is_control):
    edit_tokenizer(hf_folder, added_tokens=[{"id": 280, "content": text, "special": False}])
    tokenizer = Tokenizer.load(hf_folder)
    assert tokenizer.encode(text, parse_special=True) == [280]
    assert (tokenizer.encode(text) != [280]) == is_control


@pytest.fixture
def without_tokenizer(hf_folder):
    """With room for a SentencePiece vocabulary."""
    write_hf_folder(hf_folder, vocab_size=512)
    embeddings = {"model.embed_tokens.weight": np.zeros((512, 64), np.float32)}
    save_file(hf_weights() | embeddings, hf_folder / "model.safetensors")
    (hf_folder / "tokenizer.json").unlink()
    return hf_folder


@pytest.mark.parametrize("adds_space", [True, False])
def test_a_sentencepiece_model_gives_its_own_ids(without_tokenizer, adds_space):
    write_sentencepiece(without_tokenizer, adds_space)
    original = sentencepiece.SentencePieceProcessor(str(without_tokenizer / "tokenizer.model"))
    text = TEXT + "  naïve 🦙"
    assert Tokenizer.load(without_tokenizer).encode(text) == original.encode(text, add_bos=True)


@pytest.mark.parametrize(
    ("training", "message"),
    [
        ({"model_type": "char"}, "model type CHAR"),
        ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces"),
    ],
)
def test_a_sentencepiece_model_that_cuts_otherwise(without_tokenizer, training, message):
    write_sentencepiece(without_tokenizer, **training | {"byte_fallback": False})
    with pytest.raises(ModelError, match=message):
        Tokenizer.load(without_tokenizer)


def test_tokens_that_swallow_the_spaces_after_them(without_tokenizer):
    write_sentencepiece(without_tokenizer)
    added = {480: {"content": "<|endoftext|>"}, 481: {"content": "<|user|>", "rstrip": True}}
    options = json.dumps({"added_tokens_decoder": added})
    (without_tokenizer / "tokenizer_config.json").write_text(options)
    encode = partial(Tokenizer.load(without_tokenizer).encode, parse_special=True)
    assert encode("<|user|>\n we") == encode("<|user|>we")
    assert encode("<|endoftext|>\n we") != encode("<|endoftext|>we")
