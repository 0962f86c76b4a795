"""GGUF files that hold a vocabulary and nothing else."""

import json
import os
from itertools import pairwise

from refengine.bench.upstream_runner import pinned_binding
from refengine.vocab.byte_bpe import BYTE_OF
from refengine.vocab.pre_tokenizers import PRE_TOKENIZERS, SPACE
from refengine.weights.gguf_writer import write_gguf
from refengine.weights.hf_families import read_config
from refengine.weights.hf_vocab import vocab_metadata

# Tokens that the file calls normal, further keys, and which of them end generation beside EOS.
SPELLINGS = {
    "qwen": (
        "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|fim_pad|> <|repo_name|> <|file_sep|>",
        {},
        "<|fim_pad|> <|repo_name|> <|file_sep|>",
    ),
    "named by a key": (
        "<gap> <fim_pad> <PRE>",
        {"fim_pad_token_id": 1, "prefix_token_id": 1},
        "<gap>",
    ),
    "harmony": ("<|end|> <|return|> <|call|> <|channel|> <|start|>", {}, "<|return|> <|call|>"),
    "solar open": ("<|end|> <|flush|> <|calls|>", {}, "<|flush|> <|calls|>"),
    "phi-3": ("<|end|> <|return|> <|user|>", {}, "<|end|> <|return|>"),
    "html": ("</s> <|im_end|>", {}, "<|im_end|>"),
    "gemma 4": ("</s> <|tool_response> <turn|>", {}, "<|tool_response> <turn|>"),
    "plamo": ("<|plamo:eos|> </s>", {"eot_token_id": 1}, "<|plamo:eos|>"),
    "flint": ("<|user|> <|observation|>", {"pre": "flint"}, "<|user|> <|observation|>"),
    "others": (
        "[e~[ _<EOT> <|ifm|im_end|> [PAD] <REPO>",
        {},
        "[e~[ _<EOT> <|ifm|im_end|> [PAD] <REPO>",
    ),
}


def write_vocabulary(path, tokens, keys):
    """Token 0 is BOS and EOS. Then come `tokens`, and a token for each byte."""
    tokens = list(dict.fromkeys(["<mask>", *tokens, *BYTE_OF, "ab"]))
    usual = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [3] + [1] * (len(tokens) - 1),
    }
    usual |= {"merges": ["a b"], "bos_token_id": 0, "eos_token_id": 0, "unknown_token_id": 0}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (usual | keys).items()}
    write_gguf(path, {"general.architecture": "llama"} | metadata, [])
    return path


def write_revealing_vocabulary(path, texts, pre, keys=None):
    """Any two neighbours in `texts` can merge, so a cut in another place gives other ids.

    A trained vocabulary would hide most such mistakes: it has no tokens that span its own cuts.
    """
    if PRE_TOKENIZERS[pre].byte_level:
        symbol_of = {byte: symbol for symbol, byte in BYTE_OF.items()}
        texts = ["".join(symbol_of[byte] for byte in text.encode()) for text in texts]
        tokens = []
    else:
        texts = [text.replace(" ", SPACE).replace("\0", "") for text in texts]
        tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["\n\n\n"]
        tokens += sorted(set("".join(texts)) - {"中"})
    pairs = sorted({pair for text in texts for pair in pairwise(text) if "中" not in pair})
    tokens += [*map("".join, pairs), "years"]  # no merge makes that word
    merges = [" ".join(pair) for pair in pairs]
    return write_vocabulary(path, tokens, {"pre": pre, "merges": merges} | (keys or {}))


def upstreams_special_tokens(model):
    """In upstream's process: the tokens that end generation, and those that show as text."""
    c, ffi = pinned_binding().c, pinned_binding().ffi
    params = c.llama_model_default_params()
    params.vocab_only = True
    loaded = c.llama_model_load_from_file(os.fsencode(model), params)
    vocab, text = c.llama_model_get_vocab(loaded), ffi.new("char[1]")
    ids = range(c.llama_vocab_n_tokens(vocab))
    endings = [id for id in ids if c.llama_vocab_is_eog(vocab, id)]
    shown = [id for id in ids if c.llama_token_to_piece(vocab, id, text, 1, 0, False)]
    c.llama_model_free(loaded)
    return endings, shown


def edit_json(path, **keys):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


def convert_vocabulary(folder, config):
    """The tokenizer files in a folder, as a GGUF file without weights."""
    edit_json(folder / "config.json", **config)
    metadata = vocab_metadata(folder, read_config(folder / "config.json"))
    write_gguf(folder / "v.gguf", {"general.architecture": "llama"} | metadata, [])
    return folder / "v.gguf"
