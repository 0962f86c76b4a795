"""A Hugging Face model's tokenizer files, as GGUF metadata."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from gguf import TokenType
from pydantic import BaseModel, RootModel

from refengine.errors import ModelError

from .hf_config import Config, read_json
from .hf_tokenizer import SPACE, AddedToken, TokenizerFile

# Some models mark their control tokens `special: false`, so upstream also goes by the spelling.
_LOOKS_SPECIAL = re.compile(
    r"<pad>|<mask>|<2mass>|\[@BOS@]|<\|(.*\|)?>|<\uff5c(.*\uff5c)?>|<unused.*>", re.DOTALL
)
_ADDED_SCORE, _PADDING_SCORE = -1000.0, -10000.0  # as upstream's converter writes them


class Token(NamedTuple):
    text: str
    kind: int
    score: float = _ADDED_SCORE


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _TokenizerConfig(BaseModel):
    bos_token: str | dict[str, Any] | None = None
    eos_token: str | dict[str, Any] | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    added_tokens_decoder: dict[int, AddedToken] = {}
    chat_template: str | list[_NamedTemplate] | dict[str, str] | None = None


def vocab_metadata(folder: Path, config: Config) -> dict[str, Any]:
    path = folder / "tokenizer.json"
    file = read_json(path, TokenizerFile) if path.exists() else None
    if not file and not (folder / "tokenizer.model").exists():
        if any(folder.glob("tokenizer*")):
            raise ModelError(f"{path} is missing, as is tokenizer.model: no other format is read")
        return {"tokenizer.ggml.model": "no_vocab"}

    options = _options(folder / "tokenizer_config.json")
    metadata: dict[str, Any] = {}
    if file and not file.model.byte_fallback:
        keys = _byte_level(file, config.vocab_size, path)
    else:
        added = _added_tokens(folder, file, options)
        keys = _sentencepiece(folder, file, added, config.vocab_size)
        if not file and options.add_prefix_space is not None:
            keys["add_space_prefix"] = options.add_prefix_space
        # GGUF has no key for tokens that swallow the spaces after them: upstream goes by this name.
        needed = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
        if any(token.rstrip for token in added.values()) and needed.issubset(keys["tokens"]):
            metadata["general.name"] = "Phi-3"

    keys |= _special_ids(options, config, keys["tokens"])
    opens, closes = file.wraps_text() if file else (options.add_bos_token is None, None)
    keys["add_bos_token"] = "bos_token_id" in keys and bool(opens or options.add_bos_token)
    if "eos_token_id" in keys and (closes if file else options.add_eos_token):
        keys["add_eos_token"] = True
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return metadata | _chat_templates(folder, options)


def _options(path: Path) -> _TokenizerConfig:
    return read_json(path, _TokenizerConfig) if path.exists() else _TokenizerConfig()


def _byte_level(file: TokenizerFile, n_vocab: int, path: Path) -> dict[str, Any]:
    pre = file.pre_tokenizer_name(path)
    known = {id: Token(text, TokenType.NORMAL) for text, id in file.model.vocab.items()}
    known |= {token.id: Token(token.content, kind_of(token)) for token in file.added_tokens}
    tokens, kinds, _ = columns(known, n_vocab, path)
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": kinds}
    keys |= {"merges": [" ".join(pair) for pair in file.model.pairs()]}
    return keys | ({"normalizer.nfc": True} if file.composes() else {})


def _sentencepiece(
    folder: Path, file: TokenizerFile | None, added: dict[int, AddedToken], n_vocab: int
) -> dict[str, Any]:
    if file and not (folder / "tokenizer.model").exists():
        path = folder / "tokenizer.json"
        known, adds_space = _pieces_from_merges(file), False
    else:
        path = folder / "tokenizer.model"
        known, adds_space = _pieces_from_model(path)
    if file:  # it is what transformers reads
        adds_space = file.adds_space(folder / "tokenizer.json")
    for id, token in added.items():
        if id < n_vocab:  # Gemma 3's text models list an image token that they have no row for
            kind = kind_of(token)
            text = token.content if kind == TokenType.CONTROL else token.content.replace(SPACE, " ")
            known[id] = Token(text, kind)
    tokens, kinds, scores = columns(known, n_vocab, path)
    keys = {"model": "llama", "pre": "default", "tokens": tokens, "scores": scores}
    return keys | {"token_type": kinds, "add_space_prefix": adds_space}


def _pieces_from_model(path: Path) -> tuple[dict[int, Token], bool]:
    """The pieces, and whether a space is put before the text."""
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

    try:
        model = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        raise ModelError(f"{path}: truncated, or not a SentencePiece model") from None
    if model.trainer_spec.model_type != TrainerSpec.BPE:
        kind = TrainerSpec.ModelType.Name(model.trainer_spec.model_type)
        raise ModelError(f"{path}: the SentencePiece model type {kind} is not implemented")
    normalizer = model.normalizer_spec
    if normalizer.precompiled_charsmap:
        raise ModelError(f"{path}: the normalizer {normalizer.name!r} is not implemented")
    if normalizer.remove_extra_whitespaces:
        raise ModelError(f"{path}: remove_extra_whitespaces is not implemented")
    known = {}
    for id, piece in enumerate(model.pieces):  # GGUF numbers the types as SentencePiece does
        is_literal = piece.type == TokenType.USER_DEFINED
        text = piece.piece.replace(SPACE, " ") if is_literal else piece.piece
        known[id] = Token(text, piece.type, piece.score)
    return known, normalizer.add_dummy_prefix


def _pieces_from_merges(file: TokenizerFile) -> dict[int, Token]:
    """tokenizer.json has no scores. These make the pieces in the order of its merges."""
    made = dict.fromkeys(left + right for left, right in file.model.pairs())
    scores = {text: -float(rank) for rank, text in enumerate(made)}
    known = {}
    for text, id in file.model.vocab.items():
        kind = TokenType.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else TokenType.NORMAL
        known[id] = Token(text, kind, scores.get(text, -float(len(scores))))
    return known


def _added_tokens(
    folder: Path, file: TokenizerFile | None, options: _TokenizerConfig
) -> dict[int, AddedToken]:
    """Three files may list them. Of two entries for one id, that of the newer format counts."""
    added = {}
    if (path := folder / "added_tokens.json").exists():
        ids = read_json(path, RootModel[dict[str, int]]).root
        added = {id: AddedToken(content=text) for text, id in ids.items()}
    added |= options.added_tokens_decoder
    return added | {token.id: token for token in (file.added_tokens if file else ())}


def kind_of(token: AddedToken) -> int:
    is_control = token.special or _LOOKS_SPECIAL.fullmatch(token.content)
    return TokenType.CONTROL if is_control else TokenType.USER_DEFINED


def columns(
    known: dict[int, Token], n_vocab: int, path: Path
) -> tuple[list[str], list[int], list[float]]:
    if any(not 0 <= id < n_vocab for id in known):
        raise ModelError(f"{path}: it has token ids beyond the model's {n_vocab}")
    if n_vocab > len(known) + 2**20:
        raise ModelError(f"{path}: it has {len(known)} tokens, and vocab_size is {n_vocab}")
    # Embeddings are often padded to a round number of rows.
    table = [
        known.get(id) or Token(f"[PAD{id}]", TokenType.UNUSED, _PADDING_SCORE)
        for id in range(n_vocab)
    ]
    return [t.text for t in table], [int(t.kind) for t in table], [t.score for t in table]


def _special_ids(options: _TokenizerConfig, config: Config, tokens: list[str]) -> dict[str, Any]:
    ids = {}
    for role in ("bos", "eos"):
        named, numbered = getattr(options, f"{role}_token"), getattr(config, f"{role}_token_id")
        text = named.get("content") if isinstance(named, dict) else named
        id = tokens.index(text) if text in tokens else numbered
        if isinstance(id, list):
            id = id[0] if id else None
        if id is not None and 0 <= id < len(tokens):
            ids[f"{role}_token_id"] = id
    return ids


def _chat_templates(folder: Path, options: _TokenizerConfig) -> dict[str, Any]:
    """Of several named templates, the one called default is the model's."""
    if (path := folder / "chat_template.jinja").exists():
        return {"tokenizer.chat_template": path.read_text("utf-8-sig")}
    found = options.chat_template
    if found is None:
        found = _options(folder / "chat_template.json").chat_template
    if isinstance(found, list):
        found = {each.name: each.template for each in found}
    named = {"default": found} if isinstance(found, str) else found or {}
    others = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in named.items() if name}
    default = others.pop("default", None)
    keys: dict[str, Any] = {
        f"tokenizer.chat_template.{name}": each for name, each in others.items()
    }
    keys |= {"tokenizer.chat_templates": list(others)} if others else {}
    return keys | ({} if default is None else {"tokenizer.chat_template": default})
