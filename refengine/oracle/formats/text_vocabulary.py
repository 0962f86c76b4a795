"""The vocabulary of a text golden, and the GGUF file that is made from it."""

import hashlib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from refengine.oracle.documents import Strict
from refengine.system.kept_files import folder_of_this_run
from refengine.vocab.byte_bpe import BYTE_OF
from refengine.vocab.special import Kind
from refengine.weights.gguf_writer import write_gguf


class Vocabulary(Strict):
    """The ids go to `special`, then the 256 bytes, then `tokens`, then what each merge makes.

    A spelling that comes again keeps its first id.
    """

    model: Literal["gpt2", "llama", "gemma4", "whitespace"]  # tokenizer.ggml.model
    # Further keys of the file, such as tokenizer.ggml.pre.
    metadata: dict[str, bool | Annotated[int, Field(ge=0, lt=2**31)] | str] = {}
    special: dict[str, Literal["unknown", "control", "user_defined", "unused"]] = {}
    # How the bytes are spelt: as byte-level BPE's visible symbols, or as <0x00> and so on.
    bytes: Literal["symbols", "fallback"] | None = None
    tokens: list[str] = []
    scores: dict[str, float] = {}  # SentencePiece's. They are 0 for the tokens that are not named
    merges: list[Annotated[str, Field(pattern="^[^ ]+ [^ ]+$")]] = []
    file: str | None = None  # only in exports: where the GGUF file is

    @model_validator(mode="after")
    def _is_whole(self) -> "Vocabulary":
        if not (spellings := self.spellings()):
            raise ValueError("a vocabulary needs tokens")
        for token in self.scores.keys() - set(spellings):
            raise ValueError(f"{token!r} has a score, but it is not a token")
        return self

    def spellings(self) -> list[str]:
        """By id."""
        return list(self._types())

    def _types(self) -> dict[str, int]:
        types = {token: Kind[kind.upper()].value for token, kind in self.special.items()}
        if self.bytes == "fallback":
            types |= {f"<0x{byte:02X}>": Kind.BYTE.value for byte in range(256)}
        symbols = sorted(BYTE_OF, key=BYTE_OF.__getitem__) if self.bytes == "symbols" else []
        for token in *symbols, *self.tokens, *(merge.replace(" ", "") for merge in self.merges):
            types.setdefault(token, Kind.NORMAL.value)
        return types

    def file_name(self) -> str:
        digest = hashlib.sha256(self.model_dump_json(exclude={"file"}).encode()).hexdigest()
        return f"vocabulary-{digest[:16]}.gguf"

    def path(self) -> str:
        """Of a GGUF file that lasts until this process ends."""
        if not (path := folder_of_this_run() / self.file_name()).exists():
            self.write(path)
        return str(path)

    def write(self, path: Path) -> None:
        types = self._types()
        keys: dict[str, Any] = {"model": self.model}
        keys |= {"tokens": list(types), "token_type": list(types.values())}
        if self.model == "llama":
            keys["scores"] = [self.scores.get(token, 0.0) for token in types]
        if self.merges:
            keys["merges"] = self.merges
        metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        write_gguf(path, self.metadata | metadata | {"general.architecture": "llama"}, [])
