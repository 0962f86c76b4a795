"""Turning a Hugging Face folder into a GGUF file that upstream also loads."""

import re
from collections.abc import Iterator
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
from refengine.kernels.jit import Bytes
from refengine.kernels.spec.checks import check_writable

from .gguf_file import LFS_ADVICE, LFS_POINTER
from .hf_config import LlamaConfig, read_json
from .hf_vocab import vocab_metadata
from .writing import PlannedTensor, write_gguf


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
    config = read_json(folder / "config.json", LlamaConfig)
    file_type = "ALL_F32" if format.name == "f32" else f"MOSTLY_{format.name.upper()}"
    progress = partial(tqdm, desc=f"converting to {format.name}", disable=None, leave=False)
    try:
        with ExitStack() as open_files:
            tensors = _plan(config, _open_shards(folder, open_files), format, folder)
            metadata = config.metadata() | vocab_metadata(folder, config)
            metadata["general.file_type"] = int(gguf.LlamaFileType[file_type])
            metadata["general.quantization_version"] = gguf.GGML_QUANT_VERSION
            write_gguf(target, metadata, tensors, progress)
    except UnicodeError as error:
        raise ModelError(f"cannot convert {folder} to {target}: {error}") from None


def _open_shards(folder: Path, open_files: ExitStack) -> dict[str, Any]:
    """The open file that holds each tensor."""
    paths = sorted(folder.glob("model*.safetensors"))
    if not paths:
        raise ModelError(f"{folder}: there is no model.safetensors, nor shards of one")
    holders: dict[str, Any] = {}
    for path in paths:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ModelError(f"{path}: {LFS_ADVICE}")
        if numbered := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.safetensors", path.name):
            for i in range(1, int(numbered[2]) + 1):
                if not (
                    folder / (name := f"{numbered[1]}-{i:05}-of-{numbered[2]}{path.suffix}")
                ).exists():
                    raise ModelError(f"{folder}: shard {i} is missing: {name}")
        try:
            shard = open_files.enter_context(safe_open(path, framework="numpy"))
        except SafetensorError as error:
            raise ModelError(f"{path}: truncated, or not a safetensors file: {error}") from None
        holders |= dict.fromkeys(shard.keys(), shard)
    return holders


def _expected(config: LlamaConfig) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each tensor's name in Hugging Face's files, its name in GGUF, and its shape."""
    n_embd, n_ff = config.hidden_size, config.intermediate_size
    n_q, n_kv = config.num_attention_heads * config.head_size, config.n_head_kv * config.head_size
    yield "model.embed_tokens.weight", "token_embd.weight", (config.vocab_size, n_embd)
    for i in range(config.num_hidden_layers):
        for theirs, ours, shape, has_bias in (
            ("input_layernorm", "attn_norm", (n_embd,), False),
            ("self_attn.q_proj", "attn_q", (n_q, n_embd), config.attention_bias),
            ("self_attn.k_proj", "attn_k", (n_kv, n_embd), config.attention_bias),
            ("self_attn.v_proj", "attn_v", (n_kv, n_embd), config.attention_bias),
            ("self_attn.o_proj", "attn_output", (n_embd, n_q), config.attention_bias),
            ("post_attention_layernorm", "ffn_norm", (n_embd,), False),
            ("mlp.gate_proj", "ffn_gate", (n_ff, n_embd), config.mlp_bias),
            ("mlp.up_proj", "ffn_up", (n_ff, n_embd), config.mlp_bias),
            ("mlp.down_proj", "ffn_down", (n_embd, n_ff), config.mlp_bias),
        ):
            yield f"model.layers.{i}.{theirs}.weight", f"blk.{i}.{ours}.weight", shape
            if has_bias:
                yield f"model.layers.{i}.{theirs}.bias", f"blk.{i}.{ours}.bias", shape[:1]
    yield "model.norm.weight", "output_norm.weight", (n_embd,)
    if not config.tie_word_embeddings:
        yield "lm_head.weight", "output.weight", (config.vocab_size, n_embd)


def _plan(
    config: LlamaConfig, holders: dict[str, Any], format: Format, folder: Path
) -> list[PlannedTensor]:
    kernels = kernel_set()
    output_name = "token_embd.weight" if config.tie_word_embeddings else "output.weight"

    def convert(theirs: str, ours: str, format: Format) -> Bytes:
        values = holders[theirs].get_tensor(theirs).astype(np.float32)
        if ".attn_q." in ours or ".attn_k." in ours:
            # transformers pairs value i with i + head_size/2 for RoPE; GGUF's llama, neighbours.
            halves = values.reshape(-1, 2, config.head_size // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        return kernels.quantize(np.ascontiguousarray(values), format, runtime=False).data

    planned, spare = [], set(holders) - {"lm_head.weight"}
    for theirs, ours, shape in _expected(config):
        if theirs not in holders:
            raise ModelError(f"{folder}: the tensor {theirs} is missing; is a shard absent?")
        spare.discard(theirs)
        stored = holders[theirs].get_slice(theirs)
        found = stored.get_dtype(), tuple(stored.get_shape())
        if found not in [(dtype, shape) for dtype in ("F32", "F16", "BF16")]:
            raise ModelError(f"{folder}: {theirs} is {found}, not floats of shape {shape}")
        chosen = _format_for(shape, format, is_output=ours == output_name)
        planned.append(PlannedTensor(ours, shape, chosen, partial(convert, theirs, ours, chosen)))

    if unknown := sorted(name for name in spare if not name.endswith("rotary_emb.inv_freq")):
        raise ModelError(f"{folder}: config.json does not account for the tensor {unknown[0]}")
    if config.head_size % 2:
        raise ModelError(f"{folder}: RoPE cannot pair up a head of {config.head_size} values")
    if (factors := config.freq_factors()) is not None:
        make = factors.view(np.uint8).copy
        planned.append(PlannedTensor("rope_freqs.weight", factors.shape, FORMATS["f32"], make))
    return planned


def _format_for(shape: tuple[int, ...], wanted: Format, is_output: bool) -> Format:
    if len(shape) == 1:
        return FORMATS["f32"]
    if shape[-1] % wanted.block_size:
        return FORMATS["f16"]
    # Errors in the last matrix reach the logits undamped, so it keeps eight bits.
    return FORMATS["q8_0"] if is_output and wanted.quantized else wanted
