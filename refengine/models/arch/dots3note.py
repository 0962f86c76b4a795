"""dots3-note: latent attention throughout. Some layers slide, and the others are sparse."""

from dataclasses import replace

from refengine.memory.attention.shape import AttentionShape
from refengine.memory.layer_shape import LayerShape
from refengine.memory.protocol import Layout

from ..hyperparameters import Hyperparameters
from ..layers.basic import Layer, Linear, RmsNorm
from ..layers.latent import Indexer, LatentAttention, indexer_shape, latent_shape
from ..ops import Activation, Ops
from ..recipe import SLIDING, Recipe
from .deepseek2 import WIDE_LATENT
from .deepseek32 import NO_CHOICES, TINY_SPARSE, Deepseek32


class Dots3Attention(LatentAttention):
    """The key for RoPE is normed, and a gate scales what each head has read."""

    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape, sliding: bool) -> None:
        indexer = None if sliding else Indexer(hp, layer, indexer_shape(hp, hp.rope(neox=False)))
        super().__init__(hp, layer, shape, indexer=indexer, suffix="_swa" if sliding else "")
        self.k_norm = RmsNorm(hp, f"blk.{layer}.attn_k_norm", self.rope.n_rot)
        self.gate = Linear(hp.file, f"blk.{layer}.attn_gate", hp.n_embd, self.n_head)

    def finish_key(self, ops: Ops, k_rope: Activation) -> Activation:
        return self.k_norm(ops, k_rope)

    def finish_heads(self, ops: Ops, heads: Activation, x: Activation) -> Activation:
        ops.mul(heads, ops.sigmoid(self.gate(ops, x))[..., None])
        return heads


class Dots3Note(Deepseek32):
    name = "dots3note"

    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        sliding, rope = hp.sliding_layers(), hp.rope(neox=False)
        full = [layer for layer in hp.layers if layer not in sliding]
        indexed = [i for i in hp.layers if hp.of_layer("attention.indexer.types", i, least=0)]
        hp.refuse("indexers in other layers than the full ones", indexed != full)
        hp.refuse("no sliding window", not hp.window())
        sliding_rope = replace(rope, freq_base=hp.get("rope.freq_base_swa", float))
        sliding_shape = latent_shape(hp, sliding_rope, "_swa")
        return {
            "mla": AttentionShape(dict.fromkeys(full, latent_shape(hp, rope))),
            "indexer": AttentionShape(dict.fromkeys(full, indexer_shape(hp, rope))),
            "swa": AttentionShape(dict.fromkeys(sliding, sliding_shape), hp.window()),
        }

    def mixer(self, hp: Hyperparameters, layer: int) -> Layer:
        sliding = layer in self.layout["swa"].layers
        return Dots3Attention(hp, layer, self.shape_of(layer), sliding)


Dots3Note.tiny = Recipe(
    {
        **TINY_SPARSE,
        **SLIDING,
        "attention.head_count": [4, 2],
        "attention.key_length_swa": 64,
        "attention.value_length_swa": 32,
        "attention.kv_lora_rank_swa": 32,
        "attention.key_length_mla_swa": 96,
        "attention.value_length_mla_swa": 64,
        "attention.sliding_window_pattern": [False, True],
        "attention.indexer.types": [True, False],
    },
    tensors=("exp_probs_b.bias",),
    for_a_rounded_cache=NO_CHOICES,
    for_k_quants={
        **WIDE_LATENT,
        "attention.key_length_swa": 256 + 32,
        "attention.value_length_swa": 256,
        "attention.kv_lora_rank_swa": 256,
        "attention.key_length_mla_swa": 256 + 32,
        "attention.value_length_mla_swa": 128,
    },
)
