"""The benchmark's models. Each is made on first use and kept."""

import math
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np

from refengine.kernels.formats import FORMATS, Format
from refengine.kernels.jit import Bytes
from refengine.kernels.spec.kernel_set import Kernels
from refengine.oracle.engines.upstream import Upstream
from refengine.oracle.tiny.seeded import seeded_blocks, seeded_floats
from refengine.system.files import atomic_write, cache_folder
from refengine.system.keeping import kept_file
from refengine.vocab.byte_bpe import BYTE_OF
from refengine.weights.hub import find_gguf
from refengine.weights.writing import PlannedTensor, write_gguf

REAL = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}

# Llama 3.2 1B's sizes. Its rows are whole K-quant blocks, and its weights fit no CPU's cache.
_N_VOCAB, _N_LAYER, _N_EMBD, _N_FF, _N_KV = 128256, 16, 2048, 8192, 512
_SIZES = {
    "context_length": 131072,
    "block_count": _N_LAYER,
    "embedding_length": _N_EMBD,
    "feed_forward_length": _N_FF,
    "attention.head_count": 32,
    "attention.head_count_kv": 8,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 500000.0,
}
# For each size: the layers and the vocabulary. The smaller is quick enough to time in every type.
_SEEDED = {"1B": (_N_LAYER, _N_VOCAB), "250M": (4, 4096)}
_DISTINCT_ROWS = 1024  # they repeat, which saves making them and changes no timing


def model_file(size: str, type: str, upstream: Upstream | None) -> Path | None:
    """None if it takes upstream to make it, and there is none."""
    if size in REAL and type in FORMATS:
        return find_gguf(REAL[size], type)
    name = f"models/bench-{size}-{type}.gguf"
    if size not in REAL:
        return kept_file(name, lambda path: _write_seeded(path, size, type))
    if not upstream:
        return path if (path := cache_folder() / name).exists() else None

    def quantize(path: Path) -> None:
        with atomic_write(path) as partial_path:
            source = find_gguf(REAL[size], "f16")
            upstream.call("refengine.bench.upstream_runner:quantize", source, partial_path, type)

    return kept_file(name, quantize)


def _write_seeded(path: Path, size: str, type: str) -> None:
    """At 1B each tensor has the type that `llama-quantize` would give it. At 250M all are alike."""
    (n_layer, n_vocab), is_mixed = _SEEDED[size], type not in FORMATS
    usual = FORMATS[type.removesuffix("_m") if is_mixed else type]
    output = usual if size == "250M" or type in ("f16", "q8_0") else FORMATS["q6_k"]
    tensors = [_matrix("token_embd", n_vocab, _N_EMBD, output), _norm("output_norm")]
    for layer in range(n_layer):
        eighth = _N_LAYER // 8
        is_sensitive = not eighth <= layer < 7 * eighth or (layer - eighth) % 3 == 2
        finer = FORMATS["q6_k"] if is_mixed and is_sensitive else usual
        tensors += [_norm(f"blk.{layer}.{part}_norm") for part in ("attn", "ffn")]
        tensors += [
            _matrix(f"blk.{layer}.{name}", *shape)
            for name, *shape in (
                ("attn_q", _N_EMBD, _N_EMBD, usual),
                ("attn_k", _N_KV, _N_EMBD, usual),
                ("attn_v", _N_KV, _N_EMBD, finer),
                ("attn_output", _N_EMBD, _N_EMBD, usual),
                ("ffn_gate", _N_FF, _N_EMBD, usual),
                ("ffn_up", _N_FF, _N_EMBD, usual),
                ("ffn_down", _N_EMBD, _N_FF, finer),
            )
        ]
    sizes = {f"llama.{key}": value for key, value in (_SIZES | {"block_count": n_layer}).items()}
    write_gguf(path, {"general.architecture": "llama"} | sizes | _vocabulary(n_vocab), tensors)


def _norm(name: str) -> PlannedTensor:
    ones = np.ones(_N_EMBD, np.float32).view(np.uint8)
    return PlannedTensor(f"{name}.weight", (_N_EMBD,), FORMATS["f32"], ones.copy)


def _matrix(name: str, *facts: Any) -> PlannedTensor:
    n_rows, row_length, format = facts
    return PlannedTensor(
        f"{name}.weight", (n_rows, row_length), format, partial(_rows, name, *facts)
    )


def _rows(seed: str, n_rows: int, row_length: int, format: Format) -> Bytes:
    scale, shape = math.sqrt(3 / row_length), (_DISTINCT_ROWS, row_length)
    if format.writable:
        values = seeded_floats(seed, *shape) * np.float32(scale)
        rows = Kernels().quantize(values, format, runtime=False).data
    else:
        rows = seeded_blocks(seed, format, scale, *shape).data
    return rows[np.arange(n_rows) % _DISTINCT_ROWS]


def _vocabulary(n_vocab: int) -> dict[str, Any]:
    """Made-up tokens, which take as long to load as real ones."""
    letters = "Ġabcdefghijklmnopqrstuvwxyz"
    longer = ("".join(word) for n in (2, 3, 4) for word in product(letters, repeat=n))
    words = list(islice(longer, n_vocab - len(BYTE_OF)))
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": [*BYTE_OF, *words]}
    keys["merges"] = [f"{word[:-1]} {word[-1]}" for word in words]
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
