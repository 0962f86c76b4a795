"""Hugging Face transformers, with a DynamicCache for each sequence. It needs that extra.

It dequantizes the weights, and computes in the type that --dtype names.
"""

import argparse
import base64
import json
import sys
from itertools import groupby, pairwise
from typing import Any

import gguf
import torch
import transformers
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

CAPABILITIES = {"protocol": 1, "name": "transformers", "architectures": ["llama", "qwen3"]} | {
    "operations": ["decode", "seq_rm", "seq_cp", "seq_keep", "seq_add", "seq_div", "clear"],
    "cache_types": ["f32"],
    "kernels": [],
}
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
CONFIG = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}


def load(path: str, dtype: torch.dtype) -> Any:
    try:
        file = gguf.GGUFReader(path)
    except ValueError as error:  # such as for a type that is newer than the package
        raise NotImplementedError(f"the package gguf cannot read it: {error}") from None
    name = file.fields["general.architecture"].contents()
    keys = {key.removeprefix(f"{name}."): field.contents() for key, field in file.fields.items()}
    tensors = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in file.tensors}
    sizes = {ours: keys[theirs] for ours, theirs in CONFIG.items() if theirs in keys}
    sizes["vocab_size"] = len(tensors["token_embd.weight"])
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10000.0)}
    config = transformers.AutoConfig.for_model(name, **sizes, rope_parameters=rope)
    partial = keys.get("rope.dimension_count", config.head_dim) != config.head_dim
    extras = ".bias", "scale", "_exps.weight", "freqs.weight", "qkv.weight"
    if partial or any(".scaling" in k or k.endswith(extras) for k in keys | tensors):
        raise NotImplementedError("biases, scales, experts, fused matrices, and all but plain RoPE")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[name.upper()], config.num_hidden_layers)
    for ours, weight in model.named_parameters():
        value = tensors.get(names.get_name(ours, [".weight"]), tensors["token_embd.weight"])
        if name == "llama" and ours.endswith(("q_proj.weight", "k_proj.weight")):
            # GGUF's llama pairs neighbours for RoPE; transformers pairs a head's two halves.
            value = value.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2)
        weight.data = value.reshape(weight.shape).to(dtype)
    return model


class Session:
    def __init__(self, dtype: torch.dtype, model: str, context: dict[str, Any], **_: Any) -> None:
        if context["kv_unified"] and context["n_seq_max"] > 1:
            raise NotImplementedError("sequences that share cells")
        self.model = load(model, dtype)
        self.empty: Any = torch.zeros(0, dtype=torch.long), []
        # For each sequence: its positions, and each layer's K and V.
        self.held: list[Any] = [self.empty] * context["n_seq_max"]
        self.room = -(-context["n_ctx"] // len(self.held) // 256) * 256
        self.outputs: dict[int, list[torch.Tensor]] = {}
        for i, layer in enumerate(self.model.model.layers):
            layer.register_forward_hook(lambda *x, i=i: self.outputs.setdefault(i, []).append(x[2]))

    def step(self, op: str, seq: int = -1, p0: int = -1, p1: int = -1, **more: Any) -> Any:
        reply: dict[str, Any] = {"returns": True} if op == "seq_rm" else {}
        for i, (pos, _) in enumerate(self.held):
            chosen = (pos >= p0) & ((pos < p1) | (p1 < 0)) & (seq in (i, -1))
            if op in ("seq_add", "seq_div"):
                moved = pos + more["delta"] if op == "seq_add" else pos // more["d"]
                self.move(i, torch.where(chosen, moved, pos))
            elif op in ("seq_rm", "seq_keep", "clear"):
                self.move(i, torch.where(~chosen if op == "seq_keep" else chosen, -1, pos))
        if op == "seq_cp":
            self.held[more["seq_dst"]] = self.held[more["seq_src"]]
        if op == "decode":
            reply = self.decode(**more)
        return reply | {"pos_max": [max(pos.tolist(), default=-1) for pos, _ in self.held]}

    def move(self, seq: int, new: torch.Tensor) -> None:
        """Rotate the keys to their new positions, and drop those that are now below 0."""
        (old, layers), kept = self.held[seq], new >= 0
        cos_sin = self.model.model.rotary_emb(torch.zeros(1), (new - old)[None])
        rotated = [(apply_rotary_pos_emb(k, k, *cos_sin)[1].to(k.dtype), v) for k, v in layers]
        self.held[seq] = new[kept], [(k[:, :, kept], v[:, :, kept]) for k, v in rotated]

    def decode(self, tokens: list[Any], trace: bool) -> dict[str, Any]:
        if any(len(token["seqs"]) > 1 for token in tokens):
            raise NotImplementedError("sequences that share cells")
        seqs, ids = {t["seqs"][0] for t in tokens}, range(self.model.config.vocab_size)
        if not tokens or seqs - {*range(len(self.held))} or any(t["id"] not in ids for t in tokens):
            return {"returns": -1}
        new = {seq: [t["pos"] for t in tokens if t["seqs"] == [seq]] for seq in seqs}
        for seq, its in new.items():
            following = max(self.held[seq][0].tolist(), default=max(its[0], 0) - 1) + 1
            if its[0] != following or any(b - a not in (0, 1) for a, b in pairwise(its)):
                return {"returns": -1}
        if any(len(self.held[seq][0]) + len(its) > self.room for seq, its in new.items()):
            return {"returns": 1}

        self.outputs.clear()
        runs = groupby(tokens, lambda token: token["seqs"][0])
        rows = [row for seq, run in runs for row in self.run(seq, list(run))]
        logits = [row for row, token in zip(rows, tokens, strict=True) if token["logits"]]
        data = {i: torch.cat(x, -2).float().numpy().tobytes() for i, x in self.outputs.items()}
        tensors = [
            {"name": "l_out", "layer": i, "data": base64.b64encode(data[i]).decode()} for i in data
        ]
        return {"returns": 0, "logits": logits, "tensors": tensors if trace else None}

    def run(self, seq: int, tokens: list[Any]) -> list[list[float]]:
        ids, new = (torch.tensor([token[field] for token in tokens]) for field in ("id", "pos"))
        pos = torch.cat([self.held[seq][0], new])
        cache = transformers.DynamicCache(self.held[seq][1])
        mask = torch.where(pos <= new[:, None], 0.0, -torch.inf)[None, None].to(self.model.dtype)
        logits = self.model(ids[None], mask, new[None], cache).logits[0]
        self.held[seq] = pos, [(layer.keys, layer.values) for layer in cache.layers]
        return list(logits.tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    sums = parser.parse_args().dtype
    hello = CAPABILITIES | {"arithmetic": {"activations": "exact", "sums": sums}}
    torch.set_grad_enabled(False)
    for line in sys.stdin:
        request, reply = json.loads(line), hello
        try:
            if request["op"] == "open":
                session, reply = Session(DTYPES[sums], **request), {}
            elif request["op"] != "hello":
                reply = session.step(**request)
        except NotImplementedError as error:
            reply = {"unsupported": str(error)}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
