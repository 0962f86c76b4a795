"""A Hugging Face model's tokenizer files, as GGUF metadata."""

from pathlib import Path
from typing import Any

from gguf import TokenType
from pydantic import BaseModel

from refengine.errors import ModelError

from .hf_config import LlamaConfig, read_json

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# GGUF does not store how text is cut into words. It stores the name of a known way.
_PRE_TOKENIZERS = {
    ("gpt-2 words",): "gpt-2",
    ("single digits", "gpt-2 words"): "smollm",
    (_LLAMA3_WORDS, "bytes"): "llama-bpe",
}


class _AddedToken(BaseModel):
    id: int
    content: str
    special: bool = False


class _Bpe(BaseModel):
    type: str = "BPE"
    byte_fallback: bool = False
    vocab: dict[str, int]
    merges: list[str | tuple[str, str]]


class _Step(BaseModel):
    """A pre-tokenizer or a post-processor, or a sequence of them."""

    type: str
    pretokenizers: list["_Step"] = []
    processors: list["_Step"] = []
    individual_digits: bool = False
    add_prefix_space: bool = False
    use_regex: bool = True
    pattern: dict[str, str] = {}
    single: list[dict[str, Any]] = []

    def flat(self) -> list["_Step"]:
        return self.pretokenizers or self.processors or [self]

    def summary(self) -> str:
        if self.type == "ByteLevel" and not self.add_prefix_space:
            return "gpt-2 words" if self.use_regex else "bytes"
        if self.type == "Digits" and self.individual_digits:
            return "single digits"
        return self.pattern.get("Regex", self.type)


class _TokenizerFile(BaseModel):
    model: _Bpe
    added_tokens: list[_AddedToken] = []
    normalizer: _Step | None = None
    pre_tokenizer: _Step | None = None
    post_processor: _Step | None = None


class _TokenizerConfig(BaseModel):
    bos_token: str | dict[str, Any] | None = None
    eos_token: str | dict[str, Any] | None = None
    add_bos_token: bool | None = None
    chat_template: Any = None


def vocab_metadata(folder: Path, config: LlamaConfig) -> dict[str, Any]:
    path = folder / "tokenizer.json"
    if not path.exists():
        if any(folder.glob("tokenizer*")):
            raise ModelError(f"{path} is missing, and no other tokenizer format is read")
        return {"tokenizer.ggml.model": "no_vocab"}

    file = read_json(path, _TokenizerFile)
    if file.model.byte_fallback or file.normalizer or not file.pre_tokenizer:
        raise ModelError(f"{path}: only byte-level BPE without a normalizer is implemented")
    steps = tuple(step.summary() for step in file.pre_tokenizer.flat())
    if steps not in _PRE_TOKENIZERS:
        raise ModelError(f"{path}: the pre-tokenizer {steps} is not implemented")

    tokens, types = _token_table(file, config.vocab_size, path)
    merges = [m if isinstance(m, str) else " ".join(m) for m in file.model.merges]
    keys = {"model": "gpt2", "pre": _PRE_TOKENIZERS[steps], "tokens": tokens, "token_type": types}
    keys |= {"merges": merges}

    config_path = folder / "tokenizer_config.json"
    options = (
        read_json(config_path, _TokenizerConfig) if config_path.exists() else _TokenizerConfig()
    )
    keys |= _special_ids(options, config, tokens)
    templates = file.post_processor.flat() if file.post_processor else []
    template_adds_bos = any("SpecialToken" in step.single[0] for step in templates if step.single)
    adds_bos = "bos_token_id" in keys and bool(template_adds_bos or options.add_bos_token)
    metadata = {f"tokenizer.ggml.{k}": v for k, v in (keys | {"add_bos_token": adds_bos}).items()}

    template_path = folder / "chat_template.jinja"
    if template_path.exists():
        metadata["tokenizer.chat_template"] = template_path.read_text("utf-8-sig")
    elif isinstance(options.chat_template, str):
        metadata["tokenizer.chat_template"] = options.chat_template
    return metadata


def _token_table(file: _TokenizerFile, n_vocab: int, path: Path) -> tuple[list[str], list[int]]:
    known = {id: (text, TokenType.NORMAL) for text, id in file.model.vocab.items()}
    for added in file.added_tokens:
        known[added.id] = (
            added.content,
            TokenType.CONTROL if added.special else TokenType.USER_DEFINED,
        )
    if any(not 0 <= id < n_vocab for id in known):
        raise ModelError(f"{path}: it has token ids beyond the model's {n_vocab}")
    # Embeddings are often padded to a round number of rows.
    table = [known.get(id, (f"[PAD{id}]", TokenType.UNUSED)) for id in range(n_vocab)]
    return [text for text, _ in table], [int(kind) for _, kind in table]


def _special_ids(
    options: _TokenizerConfig, config: LlamaConfig, tokens: list[str]
) -> dict[str, Any]:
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
