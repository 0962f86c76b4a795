"""What sentence-transformers does around a model, as GGUF metadata.

GGUF has a key only for the pooling. The others are ours, and upstream ignores them. A field that
admits one value refuses by name a setting that we lack.
"""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from gguf import PoolingType
from pydantic import AliasChoices, BaseModel, Field, RootModel

from refengine.errors import ModelError

from .hf_config import Config, Size, read_json, read_optional

# By the value of pooling_mode and, in older files, the ending of a key that is true.
_TYPES = {
    **dict.fromkeys(("mean", "mean_tokens"), PoolingType.MEAN),
    **dict.fromkeys(("cls", "cls_token"), PoolingType.CLS),
    "lasttoken": PoolingType.LAST,
}
_Empty = Annotated[dict[str, Any], Field(max_length=0)] | None


class _Module(BaseModel):
    type: str
    path: str

    @property
    def kind(self) -> str:
        """A class from elsewhere keeps its full name, since it may do anything."""
        is_theirs = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_theirs else self.type


class _Forward(BaseModel, extra="forbid"):
    method: Literal["forward"]
    method_output_name: Literal["last_hidden_state", "logits"]


class TransformerModule(BaseModel, extra="forbid"):
    """sentence_bert_config.json"""

    max_seq_length: Size | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification"] | None = None
    modality_config: dict[Literal["text"], _Forward] = {}  # "message" applies a chat template
    module_output_name: Literal["token_embeddings", "scores"] | None = None
    model_kwargs: _Empty = None
    processor_kwargs: _Empty = None
    config_kwargs: _Empty = None
    processing_kwargs: _Empty = None
    model_args: _Empty = None
    tokenizer_args: _Empty = None
    config_args: _Empty = None
    query_length: None = None
    document_length: None = None
    query_expansion: None = None
    tokenizer_name_or_path: None = None
    backend: Any = None  # this and the next change only the speed
    unpad_inputs: Any = None


class PoolingModule(BaseModel, extra="forbid"):
    pooling_mode: str | list[str] = []
    include_prompt: bool = True
    pooling_mode_cls_token: bool = False
    pooling_mode_max_tokens: bool = False
    pooling_mode_mean_tokens: bool = False
    pooling_mode_mean_sqrt_len_tokens: bool = False
    pooling_mode_weightedmean_tokens: bool = False
    pooling_mode_lasttoken: bool = False
    embedding_dimension: Any = None  # this and the next are only reported
    word_embedding_dimension: Any = None

    def modes(self) -> list[str]:
        if self.pooling_mode:
            return [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode
        chosen = (key.partition("pooling_mode_") for key, value in self if value is True)
        return [mode for _, found, mode in chosen if found] or ["mean"]


class NormalizeModule(BaseModel):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class ModelSettings(BaseModel):
    """config_sentence_transformers.json"""

    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Size | None = None
    activation_fn: str | None = None


class _OlderSettings(BaseModel):
    """config.json, where older cross-encoders name their activation."""

    sentence_transformers: ModelSettings = ModelSettings()
    sbert_ce_default_activation_function: str | None = None


class TokenizerSettings(BaseModel):
    """What tokenizer_config.json says of any model's input."""

    model_max_length: Annotated[float, Field(ge=1)] | None = Field(  # 1e30 stands for no limit
        None, validation_alias=AliasChoices("model_max_length", "max_len")
    )
    truncation_side: Literal["left", "right"] | None = None
    split_special_tokens: Literal[False] = False


class _Truncation(BaseModel):
    direction: Literal["Left", "Right"] = "Right"


class _TokenizerFile(BaseModel):
    truncation: _Truncation | None = None


def embedding_metadata(folder: Path, config: Config) -> dict[str, Any]:
    if not config.is_encoder and not (folder / "modules.json").exists():
        return {}
    try:
        return _metadata(folder, config)
    except ModelError as error:
        if config.is_encoder:
            raise
        # A decoder can still write text, so it is `Embedder` that refuses it.
        return {"refengine.embedding.refusal": str(error).replace(f"{folder}{os.sep}", "")}


def transformer_module(folder: Path) -> TransformerModule:
    paths = sorted(folder.glob("sentence_*_config.json"), key=lambda p: "_bert_" not in p.name)
    if paths and (folder / "modules.json").exists():
        return read_json(paths[0], TransformerModule)
    return TransformerModule()


def _metadata(folder: Path, config: Config) -> dict[str, Any]:
    n_labels = len(config.keys().get("classifier.output_labels", ()))
    settings, keys = ModelSettings(), _input_keys(folder, config)
    if (folder / "modules.json").exists():
        settings = read_optional(folder / "config_sentence_transformers.json", ModelSettings)
        keys |= _module_keys(folder, classifies=n_labels > 0)
    pooling_type = keys.pop("pooling_type", None)
    if n_labels:
        keys["sigmoid"] = _has_sigmoid(folder, settings, n_labels)
    if settings.truncate_dim:
        keys["truncate_dim"] = settings.truncate_dim

    keys |= {f"prompts.{name}": text or "" for name, text in settings.prompts.items()}
    if (default := settings.default_prompt_name) in settings.prompts:
        keys["default_prompt_name"] = default
    elif default not in (None, "query", "document"):  # these two are empty unless they are given
        raise ModelError(f"{folder}: default_prompt_name {default!r} is not among the prompts")
    metadata = {f"refengine.embedding.{key}": value for key, value in keys.items()}
    if pooling_type is not None:
        metadata[f"{config.architecture}.pooling_type"] = pooling_type
    return metadata


def _input_keys(folder: Path, config: Config) -> dict[str, Any]:
    module = transformer_module(folder)
    if module.do_lower_case and not config.is_encoder:
        raise ModelError("do_lower_case is not implemented for a decoder")
    tokenizer = read_optional(folder / "tokenizer_config.json", TokenizerSettings)
    file = read_optional(folder / "tokenizer.json", _TokenizerFile)
    truncation = file.truncation or _Truncation()
    n_positions = config.max_position_embeddings
    longest = int(min(tokenizer.model_max_length or n_positions, n_positions))
    return {
        "max_seq_length": module.max_seq_length or longest,
        "truncation_side": tokenizer.truncation_side or truncation.direction.lower(),
    }


def _module_keys(folder: Path, classifies: bool) -> dict[str, Any]:
    listing = folder / "modules.json"
    modules = [m for m in read_json(listing, RootModel[list[_Module]]).root if m.kind != "Dropout"]
    kinds = [module.kind for module in modules]
    for kind in kinds:
        if kind not in ("Transformer", "Pooling", "Normalize"):
            raise ModelError(f"{listing}: the module {kind} is not implemented")
    if kinds[:1] != ["Transformer"] or Path(modules[0].path) != Path():
        raise ModelError(f"{listing}: the first module must be the Transformer in this folder")
    if classifies and len(kinds) == 1:
        return {}
    if kinds[1:] not in (["Pooling"], ["Pooling", "Normalize"]):
        raise ModelError(f"{listing}: the sequence {', '.join(kinds)} is not implemented")

    pooling = read_json(path := folder / modules[1].path / "config.json", PoolingModule)
    modes = pooling.modes()
    if len(modes) != 1 or modes[0] not in _TYPES:
        raise ModelError(f"{path}: pooling by {' and '.join(modes)!r} is not implemented")
    for module in modules[2:]:
        read_optional(folder / module.path / "config.json", NormalizeModule)
    return {
        "pooling_type": int(_TYPES[modes[0]]),
        "include_prompt": pooling.include_prompt,
        "normalize": "Normalize" in kinds,
    }


def _has_sigmoid(folder: Path, settings: ModelSettings, n_labels: int) -> bool:
    """Whether a cross-encoder turns its logits into scores from 0 to 1."""
    older = read_json(folder / "config.json", _OlderSettings)
    name = (
        settings.activation_fn
        or older.sentence_transformers.activation_fn
        or older.sbert_ce_default_activation_function
    )
    if name is None:
        return n_labels == 1
    if not name.startswith("torch.") or not name.endswith((".Identity", ".Sigmoid")):
        raise ModelError(f"{folder}: the cross-encoder's activation {name} is not implemented")
    return name.endswith(".Sigmoid")
