"""Gemma 4: Gemma 3 with wider heads in its full-attention layers. Its last layers store nothing.

Each of those attends to the keys and values of the last sliding, or full, layer that stored any.
The small models also give each layer its own embedding, P values wide. A larger one has experts.
"""

import math

from refengine.errors import ModelError
from refengine.memory.attention.shape import interleaved
from refengine.memory.layer_shape import LayerShape
from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..layers.basic import Embedding, Layer, Linear, RmsNorm
from ..layers.experts import Experts
from ..ops import Activation, Ops, Scores, UbatchOps
from ..recipe import EXPERTS, SLIDING, TRANSFORMER, WIDE_EXPERTS, WIDE_HEADS, Feature, Recipe
from .gemma3 import Gemma3, GemmaBlock, sliding_rope
from .llama import Transformer
from .qwen3 import NormedAttention


def _n_caching(hp: Hyperparameters) -> int:
    return hp.n_layer - hp.get("attention.shared_kv_layers", int, 0)


class Gemma4Attention(NormedAttention):
    """V is normed too, without weights. In a layer that has no matrix for it, K's serves."""

    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape) -> None:
        self.parts = "qkv" if f"blk.{layer}.attn_v.weight" in hp.file else "qk"
        super().__init__(hp, layer, shape, Scores(scale=1.0))
        self.v_norm = RmsNorm(hp, None, shape.value_dim)

    def widths(self, n_head: int) -> dict[str, int]:
        return {part: n for part, n in super().widths(n_head).items() if part in self.parts}

    def project(self, ops: Ops, x: Activation) -> tuple[Activation, Activation, Activation]:
        parts = [part.as_heads(self.shape.key_dim) for part in self.qkv(ops, x)]
        return self.q_norm(ops, parts[0]), self.k_norm(ops, parts[1]), self.v_norm(ops, parts[-1])


class ReusingAttention:
    """It has only queries, and reads the keys and values that an earlier layer stored."""

    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape) -> None:
        name, width = f"blk.{layer}.attn", hp.n_head(layer) * shape.key_dim
        self.layer, self.shape = layer, shape
        self.q = Linear(hp.file, f"{name}_q", hp.n_embd, width)
        self.q_norm = RmsNorm(hp, f"{name}_q_norm", shape.key_dim)
        self.output = Linear(hp.file, f"{name}_output", width, hp.n_embd)
        for unused in "k.", "k_norm.", "v.":
            hp.file.ignore(f"{name}_{unused}")

    def __call__(self, ops: UbatchOps, x: Activation) -> Activation:
        assert self.shape.rope
        q = self.q_norm(ops, self.q(ops, x).as_heads(self.shape.key_dim))  # [T, H, D]
        ops.rope(q, self.shape.rope)
        ops.show(self.layer, Qcur=q)
        mixed = ops.attend(self.layer, q, Scores(scale=1.0))  # [T, H, D]
        ops.show(self.layer, kqv_out=mixed)
        return self.output(ops, mixed.reshape(len(x), -1))


class ExpertBlock(GemmaBlock):
    """The experts work beside the ordinary feed-forward network."""

    def __init__(self, model: Transformer, hp: Hyperparameters, layer: int) -> None:
        super().__init__(model, hp, layer)
        self.experts = Experts(hp, layer, activation=Ops.geglu, softmax=True, normalize=True)
        self.router_norm = RmsNorm(hp, None, hp.n_embd)
        self.router_norm.weight *= hp.file.floats(f"blk.{layer}.ffn_gate_inp.scale", hp.n_embd)
        self.router_norm.weight /= math.sqrt(hp.n_embd)
        self.after_dense, self.before_experts, self.after_experts = (
            RmsNorm(hp, f"blk.{layer}.{name}", hp.n_embd)
            for name in ("post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2")
        )

    def per_token(self, ops: UbatchOps, x: Activation) -> Activation:
        total = self.after_dense(ops, super().per_token(ops, x))
        routed = self.experts(ops, self.before_experts(ops, x), self.router_norm(ops, x))
        ops.add(total, self.after_experts(ops, routed))
        return total


class LayerInputs:
    """An embedding for each layer: half looked up, half made from the ordinary one."""

    def __init__(self, hp: Hyperparameters, n_vocab: int, width: int) -> None:
        file, self.shape = hp.file, (-1, hp.n_layer, width)
        self.table = Embedding(file, "per_layer_token_embd", n_vocab, hp.n_layer * width)
        self.projection = Linear(file, "per_layer_model_proj", hp.n_embd, hp.n_layer * width)
        self.norm = RmsNorm(hp, "per_layer_proj_norm", width)
        self.gates = [Linear(file, f"blk.{i}.inp_gate", hp.n_embd, width) for i in hp.layers]
        self.outputs = [Linear(file, f"blk.{i}.proj", width, hp.n_embd) for i in hp.layers]
        self.norms = [RmsNorm(hp, f"blk.{i}.post_norm", hp.n_embd) for i in hp.layers]

    def embed(self, ops: UbatchOps, x: Activation) -> Activation:  # -> [T, n_layer, P]
        looked_up = self.table(ops, ops.token_ids).reshape(*self.shape)
        made = self.projection(ops, x)
        ops.mul(looked_up, math.sqrt(self.shape[2]))
        ops.mul(made, 1 / math.sqrt(x.shape[1]))
        ops.add(looked_up, self.norm(ops, made.reshape(*self.shape)))
        ops.mul(looked_up, math.sqrt(0.5))
        return looked_up

    def add(self, ops: Ops, x: Activation, inputs: Activation, layer: int) -> None:
        gated = ops.geglu(self.gates[layer](ops, x), ops.copy(inputs[:, layer]))  # [T, P]
        ops.add(x, self.norms[layer](ops, self.outputs[layer](ops, gated)))


class Gemma4(Gemma3):
    name = "gemma4"
    without_lora = "per_layer_token_embd", "per_layer_model_proj"
    default_cap = 30.0

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        sliding, n = hp.sliding_layers(), _n_caching(hp)
        ropes = hp.rope(neox=True, factors=True), sliding_rope(hp)
        reuse = {i: n - 2 if i in sliding else n - 1 for i in hp.layers[max(n, 0) :]}
        if not 2 <= n <= hp.n_layer or any(
            (i in sliding) != (j in sliding) for i, j in reuse.items()
        ):
            raise ModelError("the layers that cache must end with a sliding one, then a full one")
        layers = {i: hp.heads(i, ropes[i in sliding], i in sliding) for i in range(n)}
        hp.refuse(
            "keys and values of two sizes", any(s.key_dim != s.value_dim for s in layers.values())
        )
        hp.refuse("no sliding window", not hp.window())
        return interleaved(layers, sliding, hp.window(), reuse)

    def __init__(self, hp: Hyperparameters, n_vocab: int) -> None:
        super().__init__(hp, n_vocab)
        width = hp.get("embedding_length_per_layer_input", int)
        self.inputs = LayerInputs(hp, n_vocab, width) if width > 0 else None
        names = {i: f"blk.{i}.layer_output_scale.weight" for i in hp.layers}
        self.scales = {i: hp.file.floats(name, 1) for i, name in names.items() if name in hp.file}

    def block(self, hp: Hyperparameters, layer: int) -> Layer:
        kind = ExpertBlock if f"blk.{layer}.ffn_gate_inp.weight" in hp.file else GemmaBlock
        return kind(self, hp, layer)

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        hp.refuse("fused Q, K and V", f"blk.{layer}.attn_qkv.weight" in hp.file)
        kind = Gemma4Attention if layer < _n_caching(hp) else ReusingAttention
        return kind(hp, layer, self.shape_of(layer))

    def forward(self, ops: UbatchOps) -> Activation:
        x = self.embed(ops)  # [T, E]
        inputs = self.inputs.embed(ops, x) if self.inputs else x
        for layer, block in enumerate(self.blocks):
            x = block(ops, x)
            if self.inputs:
                inputs = inputs if len(inputs) == len(x) else ops.only_outputs(inputs)
                self.inputs.add(ops, x, inputs, layer)
            if layer in self.scales:
                ops.mul(x, self.scales[layer])
            ops.show(layer, l_out=x)
        return x


Gemma4.tiny = Recipe(
    {
        **TRANSFORMER,
        **WIDE_HEADS,
        **SLIDING,
        "block_count": 4,
        "attention.head_count": 2,
        "attention.head_count_kv": [2, 1, 2, 1],
        "attention.key_length": 128,
        "attention.value_length": 128,
        "attention.key_length_swa": 64,
        "attention.value_length_swa": 64,
        "rope.dimension_count_swa": 64,
        "attention.sliding_window_pattern": [True, False, True, False],
        "attention.shared_kv_layers": 2,
        "embedding_length_per_layer_input": 32,
        "final_logit_softcapping": 5.0,
    },
    tensors=("rope_freqs.weight", "attn_v.weight", "layer_output_scale.weight"),
    # It leaves the scaling of scores to this norm. Unscaled, they magnify F16's rounding.
    scaled_by_head=("attn_q_norm.weight",),
    for_k_quants=WIDE_EXPERTS,
    features={
        "experts": Feature(
            "Experts beside the feed-forward network, with gate and up in one tensor.",
            EXPERTS,
            tensors=("ffn_gate_inp.weight", "ffn_gate_up_exps.weight", "ffn_down_exps.scale"),
        ),
        "no-sharing": Feature(
            "Every layer caches, and none has an embedding of its own.",
            {"attention.shared_kv_layers": 0, "embedding_length_per_layer_input": 0},
        ),
    },
)
