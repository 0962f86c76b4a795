"""Turning a Hugging Face folder into a GGUF file that upstream also loads."""

import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 - it gives NumPy the bfloat16 that safetensors asks for
import numpy as np
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from refengine.errors import InvalidArgument, ModelError
from refengine.kernels.api import kernel_set
from refengine.kernels.formats import FORMATS, Format, format_named
from refengine.kernels.jit import Bytes, Floats
from refengine.kernels.spec.checks import check_writable

from .gguf_file import LFS_ADVICE, LFS_POINTER
from .gguf_writer import PlannedTensor, write_gguf
from .hf_bert import Bert, wordpiece_metadata
from .hf_config import Config, Mapped
from .hf_families import read_config
from .hf_files import weight_names
from .hf_generation import generation_metadata
from .hf_modules import embedding_metadata
from .hf_vocab import vocab_metadata


def convert_folder(folder: Path, target: Path, type: str) -> None:
    try:
        write_converted(folder, target, type)
    except BrokenPipeError:
        raise  # the reader has had enough, which is no fault of the model's
    except OSError as error:
        reason = error.strerror or error
        raise ModelError(f"cannot convert {folder} to {target}: {reason}") from None


def write_converted(folder: Path, target: Path, type: str) -> None:
    """As `convert_folder`, but an OSError passes through, so that the caller can try elsewhere."""
    format = format_named(type)
    check_writable(format)
    if format.name in ("q8_1", "q8_k"):
        raise InvalidArgument(
            f"{format.name} is for activations: upstream cannot run weights of that type"
        )
    config, metadata = describe(folder)
    file_type = "ALL_F32" if format.name == "f32" else f"MOSTLY_{format.name.upper()}"
    progress = partial(tqdm, desc=f"converting to {format.name}", disable=None, leave=False)
    try:
        with ExitStack() as open_files:
            tensors = _plan(config, _open_shards(folder, open_files), format, folder)
            metadata["general.file_type"] = int(gguf.LlamaFileType[file_type])
            metadata["general.quantization_version"] = gguf.GGML_QUANT_VERSION
            write_gguf(target, metadata, tensors, progress)
    except UnicodeError as error:
        raise ModelError(f"cannot convert {folder} to {target}: {error}") from None


def describe(folder: Path) -> tuple[Config, dict[str, Any]]:
    """A model's configuration and GGUF metadata, for which its weights are not needed."""
    if (adapter := folder / "adapter_config.json").exists():
        raise ModelError(
            f"{adapter}: an adapter is not converted with its model. Merge the two, or move the "
            "adapter away and give it with --lora, as convert_lora_to_gguf.py writes it"
        )
    config = read_config(folder / "config.json")
    metadata: dict[str, Any] = {"general.architecture": config.architecture}
    metadata |= {f"{config.architecture}.{key}": value for key, value in config.keys().items()}
    metadata |= embedding_metadata(folder, config)
    try:
        if isinstance(config, Bert):
            return config, metadata | wordpiece_metadata(folder, config)
        metadata |= vocab_metadata(folder, config)
    except UnicodeError as error:
        raise ModelError(f"cannot convert {folder}: {error}") from None
    eos = metadata.get("tokenizer.ggml.eos_token_id")
    return config, metadata | generation_metadata(folder, config, eos)


def _open_shards(folder: Path, open_files: ExitStack) -> dict[str, Any]:
    """The open file that holds each tensor."""
    holders: dict[str, Any] = {}
    for number, name in enumerate(weight_names(folder), 1):
        if not (path := folder / name).is_file():
            raise ModelError(f"{folder}: shard {number} is missing: {name}")
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ModelError(f"{path}: {LFS_ADVICE}")
        try:
            shard = open_files.enter_context(safe_open(path, framework="numpy"))
        except SafetensorError as error:
            raise ModelError(f"{path}: truncated, or not a safetensors file: {error}") from None
        if twice := holders.keys() & shard.keys():
            raise ModelError(f"{path}: the tensor {min(twice)} is also in another shard")
        holders |= dict.fromkeys(shard.keys(), shard)
    return holders


def _plan(
    config: Config, holders: dict[str, Any], format: Format, folder: Path
) -> list[PlannedTensor]:
    kernels = kernel_set()
    stored_as = {config.usual_name(name): name for name in holders}

    def read(name: str) -> Floats:
        return np.asarray(holders[stored_as[name]].get_tensor(stored_as[name]), np.float32)

    def check(tensor: Mapped) -> None:
        if (name := stored_as.get(tensor.theirs)) is None:
            raise ModelError(f"{folder}: the tensor {tensor.theirs} is missing; is a shard absent?")
        stored = holders[name].get_slice(name)
        found = stored.get_dtype(), tuple(stored.get_shape())
        shape = tensor.shape[::-1] if tensor.transposed else tensor.shape
        if found not in [(dtype, shape) for dtype in ("F32", "F16", "BF16")]:
            raise ModelError(f"{folder}: {name} is {found}, not floats of shape {shape}")

    def convert(tensor: Mapped, format: Format) -> Bytes:
        values = read(tensor.theirs).T if tensor.transposed else read(tensor.theirs)
        values = tensor.change(values) if tensor.change else values
        return kernels.quantize(np.ascontiguousarray(values), format, runtime=False).data

    tensors = list(config.tensors())
    embeddings = output = tensors[0]
    head = Mapped("lm_head.weight", "output.weight", embeddings.shape)
    if config.tie_word_embeddings and head.theirs in stored_as:
        stored_as.setdefault(
            embeddings.theirs, stored_as[head.theirs]
        )  # either may be the one kept
    for tensor in tensors:
        check(tensor)
    if not config.is_encoder and (head.theirs in stored_as or not config.tie_word_embeddings):
        check(head)
        # transformers does not tie two matrices that differ, whatever config.json says.
        if not config.tie_word_embeddings or (read(head.theirs) != read(embeddings.theirs)).any():
            tensors.append(output := head)

    spare = stored_as.keys() - {tensor.theirs for tensor in (*tensors, head)}
    if unknown := sorted(name for name in spare if not re.fullmatch(config.unneeded, name)):
        name = stored_as[unknown[0]]
        raise ModelError(f"{folder}: config.json does not account for the tensor {name}")

    planned = []
    for tensor in tensors:
        chosen = _format_for(tensor, format, is_output=tensor is output and not config.is_encoder)
        make = partial(convert, tensor, chosen)
        planned.append(PlannedTensor(tensor.ours, tensor.shape, chosen, make))
    for name, values in config.computed_tensors().items():
        planned.append(
            PlannedTensor(name, values.shape, FORMATS["f32"], values.view(np.uint8).copy)
        )
    return planned


def _format_for(tensor: Mapped, wanted: Format, is_output: bool) -> Format:
    if len(tensor.shape) == 1 or tensor.ours.startswith(("position_embd.", "token_types.", "cls.")):
        return FORMATS["f32"]
    if tensor.shape[-1] % wanted.block_size:
        return FORMATS["f16"]
    # Errors in the last matrix reach the logits undamped, so it keeps eight bits.
    return FORMATS["q8_0"] if is_output and wanted.quantized else wanted
