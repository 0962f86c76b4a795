"""A Hugging Face model's tokenizer files, as GGUF metadata."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from gguf import TokenType

from refengine.errors import ModelError

from .hf_config import Config, read_json, read_optional
from .hf_tokenizer import SPACE, AddedToken, TokenizerFile
from .hf_tokenizer_config import TokenizerConfig, added_tokens

# Some models mark their control tokens `special: false`, so upstream also goes by the spelling.
_LOOKS_SPECIAL = re.compile(
    r"<pad>|<mask>|<2mass>|\[@BOS@]|<\|(.*\|)?>|<\uff5c(.*\uff5c)?>|<unused.*>", re.DOTALL
)
_ADDED_SCORE, _PADDING_SCORE = -1000.0, -10000.0  # as upstream's converter writes them

Added = dict[int, AddedToken]


class Entry(NamedTuple):
    text: str
    kind: int
    score: float = _ADDED_SCORE


def vocab_metadata(folder: Path, config: Config) -> dict[str, Any]:
    path = folder / "tokenizer.json"
    file = read_json(path, TokenizerFile) if path.exists() else None
    if not file and not (folder / "tokenizer.model").exists():
        if any(folder.glob("tokenizer*")):
            raise ModelError(f"{path} is missing, as is tokenizer.model: no other format is read")
        return {"tokenizer.ggml.model": "no_vocab"}

    options = TokenizerConfig.of(folder)
    if file and not file.model.byte_fallback:
        keys, added = _byte_level(folder, file, options, config.vocab_size)
    else:
        keys, added = _sentencepiece(folder, file, options, config)
    keys |= _special_ids(options, config, keys["tokens"])
    keys |= _wrapping(path, file, options, keys)
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return metadata | _flags(folder, added, keys["tokens"]) | _chat_templates(folder, options)


def _byte_level(
    folder: Path, file: TokenizerFile, options: TokenizerConfig, n_vocab: int
) -> tuple[dict[str, Any], Added]:
    path = folder / "tokenizer.json"
    pre = file.pre_tokenizer_name(path)
    if options.add_prefix_space and options.names_class("", "GPT2Tokenizer", "Qwen2Tokenizer"):
        raise ModelError(f"{folder}: add_prefix_space is not implemented for byte-level BPE")
    added = added_tokens(folder, file, options, file.model.vocab)
    known = {id: Entry(text, TokenType.NORMAL) for text, id in file.model.vocab.items()}
    known |= {id: Entry(token.content, kind_of(token)) for id, token in added.items()}
    tokens, kinds, _ = columns(known, n_vocab, path)
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": kinds}
    keys |= {"merges": [" ".join(pair) for pair in file.model.pairs()]}
    return keys | {"normalizer.nfc": file.composes()}, added


def _sentencepiece(
    folder: Path, file: TokenizerFile | None, options: TokenizerConfig, config: Config
) -> tuple[dict[str, Any], Added]:
    path = folder / "tokenizer.model"
    known, adds_space = _pieces_from_model(path) if path.exists() else ({}, False)
    scheme = "sentencepiece" if adds_space else "never"
    if file:  # it is what transformers reads
        scheme = file.prepend_scheme(folder / "tokenizer.json")
        if len(file.model.vocab) > len(known):
            known, path = _pieces_from_merges(file), folder / "tokenizer.json"

    # This class sets the files' own scheme aside.
    if options.names_class("LlamaTokenizer") and config.heeds_tokenizer_class:
        adds_space = (
            scheme != "never" if options.add_prefix_space is None else options.add_prefix_space
        )
        scheme = ("always" if options.legacy else "first") if adds_space else "never"
    elif not file and options.add_prefix_space is False:
        scheme = "never"
    elif not file and adds_space and options.legacy is False:
        scheme = "first"

    plain = {token.text: id for id, token in known.items() if token.kind == TokenType.NORMAL}
    added = added_tokens(folder, file, options, plain)
    # Gemma 3's text models list an image token that they have no row for.
    added = {id: token for id, token in added.items() if id < config.vocab_size}
    for id, token in added.items():
        if token.normalized and file and scheme == "sentencepiece":  # it would take a space too
            raise ModelError(f"{folder}: the normalized token {token.content!r} is not implemented")
        kind = kind_of(token)
        text = token.content if kind == TokenType.CONTROL else token.content.replace(SPACE, " ")
        known[id] = Entry(text, kind)
    tokens, kinds, scores = columns(known, config.vocab_size, path)
    keys: dict[str, Any] = {"model": "llama", "pre": "default", "tokens": tokens, "scores": scores}
    keys |= {"token_type": kinds, "add_space_prefix": scheme != "never"}
    if scheme in ("always", "first"):
        keys["metaspace.prepend_scheme"] = scheme
    return keys, added


def _pieces_from_model(path: Path) -> tuple[dict[int, Entry], bool]:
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
    if not normalizer.escape_whitespaces or model.trainer_spec.treat_whitespace_as_suffix:
        raise ModelError(f"{path}: only a {SPACE} before a word is implemented as its space")
    known = {}
    for id, piece in enumerate(model.pieces):  # GGUF numbers the types as SentencePiece does
        is_literal = piece.type == TokenType.USER_DEFINED
        text = piece.piece.replace(SPACE, " ") if is_literal else piece.piece
        known[id] = Entry(text, piece.type, piece.score)
    return known, normalizer.add_dummy_prefix


def _pieces_from_merges(file: TokenizerFile) -> dict[int, Entry]:
    """tokenizer.json has no scores. These make the pieces in the order of its merges."""
    made = dict.fromkeys(left + right for left, right in file.model.pairs())
    scores = {text: -float(rank) for rank, text in enumerate(made)}
    known = {}
    for text, id in file.model.vocab.items():
        kind = TokenType.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", text) else TokenType.NORMAL
        known[id] = Entry(text, kind, scores.get(text, -float(len(scores))))
    return known


def _flags(folder: Path, added: Added, tokens: list[str]) -> dict[str, Any]:
    """GGUF has no keys for how added tokens are found in a text, so these are our own."""
    for token in added.values():
        if token.single_word:
            raise ModelError(f"{folder}: single_word, of {token.content!r}, is not implemented")
    keys: dict[str, Any] = {}
    for flag in "lstrip", "rstrip", "normalized":
        if flagged := [tokens[id] for id, token in sorted(added.items()) if getattr(token, flag)]:
            keys[f"refengine.added_tokens.{flag}"] = flagged
    needed = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
    if "refengine.added_tokens.rstrip" in keys and needed.issubset(tokens):
        keys["general.name"] = "Phi-3"  # upstream goes by this name
    return keys


def kind_of(token: AddedToken) -> int:
    is_control = token.special or _LOOKS_SPECIAL.fullmatch(token.content)
    return TokenType.CONTROL if is_control else TokenType.USER_DEFINED


def columns(
    known: dict[int, Entry], n_vocab: int, path: Path
) -> tuple[list[str], list[int], list[float]]:
    if any(not 0 <= id < n_vocab for id in known):
        raise ModelError(f"{path}: it has token ids beyond the model's {n_vocab}")
    if n_vocab > len(known) + 2**20:
        raise ModelError(f"{path}: it has {len(known)} tokens, and vocab_size is {n_vocab}")
    # Embeddings are often padded to a round number of rows.
    table = [
        known.get(id) or Entry(f"[PAD{id}]", TokenType.UNUSED, _PADDING_SCORE)
        for id in range(n_vocab)
    ]
    return [t.text for t in table], [int(t.kind) for t in table], [t.score for t in table]


def _special_ids(options: TokenizerConfig, config: Config, tokens: list[str]) -> dict[str, Any]:
    ids = {}
    for role in ("bos", "eos"):
        text, numbered = options.token(role), getattr(config, f"{role}_token_id")
        id = tokens.index(text) if text in tokens else numbered
        if isinstance(id, list):
            id = id[0] if id else None
        if id is not None and 0 <= id < len(tokens):
            ids[f"{role}_token_id"] = id
    return ids


def _wrapping(
    path: Path, file: TokenizerFile | None, options: TokenizerConfig, ids: dict[str, Any]
) -> dict[str, Any]:
    """GGUF can only put BOS before a text and EOS after it."""
    if not file:
        wanted = {"bos": options.add_bos_token is not False, "eos": options.add_eos_token}
    else:
        before, after = file.wrapping(path)
        for role, added in ("bos", before), ("eos", after):
            if added not in ([], [ids.get(f"{role}_token_id")]):
                raise ModelError(f"{path}: its post_processor adds {added}, not the {role}_token")
        wanted = {"bos": bool(before) or options.add_bos_token, "eos": bool(after)}
    return {
        f"add_{role}_token": f"{role}_token_id" in ids and bool(wanted[role]) for role in wanted
    }


def _chat_templates(folder: Path, options: TokenizerConfig) -> dict[str, Any]:
    """Of several named templates, the one called default is the model's."""
    if (path := folder / "chat_template.jinja").exists():
        return {"tokenizer.chat_template": path.read_text("utf-8-sig")}
    found = options.chat_template
    if found is None:
        found = read_optional(folder / "chat_template.json", TokenizerConfig).chat_template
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
