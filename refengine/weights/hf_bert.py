"""BERT's checkpoints: their tensors, and their WordPiece vocabulary."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from gguf import TokenType
from pydantic import BaseModel, PositiveFloat

from refengine.errors import ModelError

from .hf_config import Config, Mapped, Size, read_json
from .hf_tokenizer import SPACE, NumberedToken, Step
from .hf_vocab import Token, columns, kind_of


class Bert(Config):
    architecture = "bert"
    is_encoder = True
    prefix = r"bert\."
    unneeded = r"embeddings\.position_ids|pooler\..*|cls\..*"  # the heads of pre-training
    layers = "encoder.layer"
    first = (
        ("embeddings.word_embeddings", "token_embd", "vocab embd"),
        ("embeddings.position_embeddings", "position_embd", "context embd"),
        ("embeddings.token_type_embeddings", "token_types", "types embd"),
        ("embeddings.LayerNorm", "token_embd_norm", "embd"),
    )
    each_layer = (
        ("attention.self.query", "attn_q", "q embd"),
        ("attention.self.key", "attn_k", "kv embd"),
        ("attention.self.value", "attn_v", "kv embd"),
        ("attention.output.dense", "attn_output", "embd q"),
        ("attention.output.LayerNorm", "attn_output_norm", "embd"),
        ("intermediate.dense", "ffn_up", "ff embd"),
        ("output.dense", "ffn_down", "embd ff"),
        ("output.LayerNorm", "layer_output_norm", "embd"),
    )
    last = ()

    architectures: list[str] | None = None
    id2label: dict[int, str] = {0: "LABEL_0", 1: "LABEL_1"}
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: PositiveFloat = 1e-12
    # Upstream has only the approximation by tanh, which is within 0.0005 of the exact GELU.
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    @property
    def labels(self) -> list[str]:
        """Empty unless it classifies a text, as a cross-encoder does."""
        classifies = "BertForSequenceClassification" in (self.architectures or ())
        return [label for _, label in sorted(self.id2label.items())] if classifies else []

    def keys(self) -> dict[str, Any]:
        keys = super().keys() | {"attention.layer_norm_epsilon": self.layer_norm_eps}
        keys["attention.causal"] = False
        return keys | ({"classifier.output_labels": self.labels} if self.labels else {})

    def sizes(self) -> dict[str, int]:
        return super().sizes() | {"types": self.type_vocab_size}

    def has_bias(self, module: str) -> bool:
        return module not in ("token_embd", "position_embd", "token_types")

    def tensors(self) -> Iterator[Mapped]:
        yield from super().tensors()
        if self.labels:  # upstream's converter drops the pooler, and the scores are then wrong
            heads = {"pooler.dense": ("cls", self.hidden_size)}
            heads["classifier"] = "cls.output", len(self.labels)
            for theirs, (ours, n_out) in heads.items():
                yield Mapped(f"{theirs}.weight", f"{ours}.weight", (n_out, self.hidden_size))
                yield Mapped(f"{theirs}.bias", f"{ours}.bias", (n_out,))

    def usual_name(self, stored: str) -> str:
        """The first checkpoints call a norm's weight gamma, and its bias beta."""
        name = super().usual_name(stored)
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


class _WordPiece(BaseModel):
    type: Literal["WordPiece"] = "WordPiece"
    vocab: dict[str, int]
    unk_token: str
    continuing_subword_prefix: Literal["##"] = "##"
    max_input_chars_per_word: Size = 100


class _Normalizer(BaseModel):
    type: Literal["BertNormalizer"]
    clean_text: Literal[True] = True
    handle_chinese_chars: Literal[True] = True
    lowercase: bool = True
    strip_accents: bool | None = None  # None: if it lowers the case


class _PreTokenizer(BaseModel):
    type: Literal["BertPreTokenizer"]


class _TokenizerFile(BaseModel):
    model: _WordPiece
    added_tokens: list[NumberedToken] = []
    normalizer: _Normalizer
    pre_tokenizer: _PreTokenizer
    post_processor: Step


def wordpiece_metadata(folder: Path, config: Bert) -> dict[str, Any]:
    path = folder / "tokenizer.json"
    file = read_json(path, _TokenizerFile)
    ids = file.model.vocab | {token.content: token.id for token in file.added_tokens}
    kinds = {token.id: kind_of(token) for token in file.added_tokens}
    known = {id: _token(text, kinds.get(id, TokenType.NORMAL)) for text, id in ids.items()}
    tokens, token_types, _ = columns(known, config.vocab_size, path)

    opening, closing = file.post_processor.wrapping()
    named = {"bos": opening, "eos": closing, "seperator": closing}  # upstream spells it so
    named["unknown"] = file.model.unk_token
    if not {opening, closing, file.model.unk_token} <= ids.keys():
        raise ModelError(f"{path}: it must have an unknown token, and one for each end of a text")
    keys = {f"{role}_token_id": ids[text] for role, text in named.items() if text}
    metadata: dict[str, Any] = {
        "model": "bert",
        "tokens": tokens,
        "token_type": token_types,
        **keys,
    }
    metadata |= {"token_type_count": config.type_vocab_size}
    metadata |= {"add_bos_token": True, "add_eos_token": True, "add_sep_token": False}
    metadata["normalizer.lowercase"] = file.normalizer.lowercase
    if file.normalizer.strip_accents is not None:
        metadata["normalizer.strip_accents"] = file.normalizer.strip_accents
    return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()} | {
        "refengine.wordpiece.bert_normalizer": True,
        "refengine.wordpiece.max_input_chars_per_word": file.model.max_input_chars_per_word,
    }


def _token(text: str, kind: int) -> Token:
    """GGUF marks the tokens that begin a word, and not those that go on with one."""
    if kind != TokenType.CONTROL:
        text = text[2:] if text.startswith("##") else SPACE + text
    return Token(text, kind)
