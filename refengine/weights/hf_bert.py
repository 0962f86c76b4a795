"""BERT's checkpoints: their tensors, and their WordPiece vocabulary."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from gguf import TokenType
from pydantic import BaseModel, Field, PositiveFloat

from refengine.errors import ModelError

from .hf_config import Config, Mapped, Size, read_json
from .hf_modules import transformer_module
from .hf_tokenizer import SPACE, Step
from .hf_vocab import Entry, columns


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
    id2label: dict[int, str] | None = None
    num_labels: int = Field(2, ge=0, le=2**16)  # if id2label does not name them
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: PositiveFloat = 1e-12
    # Upstream has only the approximation by tanh, which is within 0.0005 of the exact GELU.
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    is_causal: Literal[False] | None = None
    add_cross_attention: Literal[False] = False

    @property
    def labels(self) -> list[str]:
        """Empty unless it classifies a text, as a cross-encoder does."""
        if "BertForSequenceClassification" not in (self.architectures or ()):
            return []
        named = self.id2label or {i: f"LABEL_{i}" for i in range(self.num_labels)}
        return [label for _, label in sorted(named.items())]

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


class _AddedToken(BaseModel):
    content: str
    special: bool = False
    normalized: bool = False  # looked for once the text has lost its capitals and accents
    single_word: Literal[False] = False


class _NumberedToken(_AddedToken):
    id: int


class _PostProcessor(Step):
    pair: list[dict[str, dict[str, Any]]] = []

    def pairs_as_bert(self) -> bool:
        """[CLS] A [SEP] with the first token type, and then B [SEP] with the second."""
        cls, sep = self.wrapping()
        parts = [(p.get("id"), p.get("type_id")) for each in self.pair for p in each.values()]
        usual = [(cls, 0), ("A", 0), (sep, 0), ("B", 1), (sep, 1)]
        return self.type == "BertProcessing" or parts == usual


class _TokenizerFile(BaseModel):
    model: _WordPiece
    added_tokens: list[_NumberedToken] = []
    normalizer: _Normalizer
    pre_tokenizer: _PreTokenizer
    post_processor: _PostProcessor


_Named = str | _AddedToken | None


class WordPieceSettings(BaseModel):
    """tokenizer_config.json, from which BertTokenizer builds all but the vocabulary afresh."""

    tokenizer_class: Literal[
        "BertTokenizer", "BertTokenizerFast", "PreTrainedTokenizerFast", "TokenizersBackend", None
    ] = None
    do_lower_case: bool = True
    strip_accents: bool | None = None
    tokenize_chinese_chars: Literal[True] = True
    model_input_names: list[str] | None = None
    cls_token: _Named = None
    sep_token: _Named = None
    unk_token: _Named = None
    pad_token: _Named = None
    mask_token: _Named = None
    additional_special_tokens: list[_Named] | None = None
    extra_special_tokens: list[_Named] | dict[str, _Named] | None = None
    added_tokens_decoder: dict[int, _AddedToken] = {}

    @property
    def is_berts(self) -> bool:
        """The other classes take tokenizer.json as it is."""
        return (self.tokenizer_class or "Bert").startswith("Bert")

    def special_tokens(self) -> list[str]:
        extra = self.extra_special_tokens or []
        tokens = [self.cls_token, self.sep_token, self.unk_token, self.pad_token, self.mask_token]
        tokens += extra.values() if isinstance(extra, dict) else extra
        tokens += self.additional_special_tokens or []
        return [_spelling(token) for token in tokens if token]


def wordpiece_metadata(folder: Path, config: Bert) -> dict[str, Any]:
    path = folder / "tokenizer.json"
    file, settings = read_json(path, _TokenizerFile), WordPieceSettings()
    lowers, strips = file.normalizer.lowercase, file.normalizer.strip_accents
    if (settings_path := folder / "tokenizer_config.json").exists():
        settings = read_json(settings_path, WordPieceSettings)
        if settings.is_berts:
            lowers, strips = settings.do_lower_case, settings.strip_accents
    if not settings.added_tokens_decoder and (older := folder / "special_tokens_map.json").exists():
        names = read_json(older, WordPieceSettings)
        settings = settings.model_copy(update={k: v for k, v in names if v and "_token" in k})
    strips = lowers if strips is None else strips
    lowers |= transformer_module(folder).do_lower_case

    added = {token.id: token for token in file.added_tokens} | settings.added_tokens_decoder
    ids = file.model.vocab | {token.content: id for id, token in added.items()}
    kinds = {id: _kind(token, lowers or strips, path) for id, token in added.items()}
    for text in settings.special_tokens():
        if text not in ids:
            raise ModelError(f"{folder}: the special token {text!r} is not in {path.name}")
        kinds[ids[text]] = TokenType.CONTROL
    known = {id: _token(text, kinds.get(id, TokenType.NORMAL)) for text, id in ids.items()}
    tokens, token_types, _ = columns(known, config.vocab_size, path)

    opening, closing = file.post_processor.wrapping()
    unknown = file.model.unk_token
    if settings.is_berts:
        opening = _spelling(settings.cls_token or opening)
        closing = _spelling(settings.sep_token or closing)
        unknown = _spelling(settings.unk_token or unknown)
    elif config.labels and not file.post_processor.pairs_as_bert():
        raise ModelError(f"{path}: its post_processor's template for a pair is not implemented")
    if not {opening, closing, unknown} <= ids.keys():
        raise ModelError(f"{path}: it must have an unknown token, and one for each end of a text")
    named = {"bos": opening, "eos": closing, "seperator": closing}  # upstream spells it so
    named["unknown"] = unknown
    metadata: dict[str, Any] = {"model": "bert", "tokens": tokens, "token_type": token_types}
    metadata |= {f"{role}_token_id": ids[text] for role, text in named.items()}
    metadata |= {"token_type_count": config.type_vocab_size}
    metadata |= {"add_bos_token": True, "add_eos_token": True, "add_sep_token": False}
    metadata |= {"normalizer.lowercase": lowers, "normalizer.strip_accents": strips}
    inputs = settings.model_input_names
    has_types = "token_type_ids" in inputs if inputs else settings.is_berts
    return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()} | {
        "refengine.wordpiece.max_input_chars_per_word": file.model.max_input_chars_per_word,
        "refengine.embedding.token_type_ids": has_types,
    }


def _spelling(token: str | _AddedToken) -> str:
    return token if isinstance(token, str) else token.content


def _kind(token: _AddedToken, text_is_normalized: bool, path: Path) -> int:
    if token.normalized and text_is_normalized:  # GGUF's are found only as they are spelt
        raise ModelError(
            f"{path}: the added token {token.content!r} is normalized, which is not implemented"
        )
    return TokenType.CONTROL if token.special else TokenType.USER_DEFINED


def _token(text: str, kind: int) -> Entry:
    """GGUF marks the tokens that begin a word, and not those that go on with one."""
    if kind == TokenType.NORMAL:
        text = text[2:] if text.startswith("##") else SPACE + text
    return Entry(text, kind)
