"""A tiny model in Hugging Face's layout, and ways to damage a GGUF file."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file

from refengine.vocab.byte_bpe import BYTE_OF
from refengine.weights.gguf_file import GgufFile

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

MERGES = ["h e", "l l", "he ll", "hell o", "Ġ w", "1 2"]
TOKENS = ["<|endoftext|>", "<|im_end|>", "<note>", *BYTE_OF, *(m.replace(" ", "") for m in MERGES)]
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def hf_weights():
    rng = np.random.default_rng(0)
    shapes = {"model.embed_tokens": (288, 64), "model.norm": (64,)}
    for i in range(2):
        for name, shape in {
            "input_layernorm": (64,),
            "post_attention_layernorm": (64,),
            "self_attn.q_proj": (64, 64),
            "self_attn.k_proj": (32, 64),
            "self_attn.v_proj": (32, 64),
            "self_attn.o_proj": (64, 64),
            "mlp.gate_proj": (96, 64),
            "mlp.up_proj": (96, 64),
            "mlp.down_proj": (64, 96),
        }.items():
            shapes[f"model.layers.{i}.{name}"] = shape
    return {
        f"{name}.weight": np.float32(rng.normal(1 if len(shape) == 1 else 0, 0.15, shape))
        for name, shape in shapes.items()
    }


def write_hf_folder(folder, **config):
    folder.mkdir(exist_ok=True)
    tokenizer = {
        "model": {"vocab": {token: id for id, token in enumerate(TOKENS)}, "merges": MERGES},
        "added_tokens": [{"id": i, "content": TOKENS[i], "special": i < 2} for i in range(3)],
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel"}],
        },
    }
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    save_file(hf_weights(), folder / "model.safetensors")
    return folder


def split_weights(folder, *names):
    """Replace model.safetensors by these shards and their index."""
    (folder / "model.safetensors").unlink()
    weight_map = {}
    for i, name in enumerate(names):
        shard = dict(list(hf_weights().items())[i :: len(names)])
        (folder / name).parent.mkdir(exist_ok=True)
        save_file(shard, folder / name)
        weight_map |= dict.fromkeys(shard, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def rewritten(source, target, changes=None, drop=(), tensors=True, **writer_options):
    """A GGUF file again, by the gguf package's writer, which can split it and align it."""
    file = GgufFile(source)
    writer = gguf.GGUFWriter(target, file.metadata["general.architecture"], **writer_options)
    for key, value in (file.metadata | (changes or {})).items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif key != "general.architecture" and key not in drop:
            value = value.tolist() if isinstance(value, np.ndarray) else value
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind.UINT32 if type(value) is int else kind)
    for name in file.tensor_names() if tensors else ():
        writer.add_tensor(name, file.floats(name, *file.shape(name)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def patched(data, after, skip, new):
    """`data` with `new` written `skip` bytes beyond the first `after`."""
    at = data.index(after) + len(after) + skip
    return data[:at] + new + data[at + len(new) :]
