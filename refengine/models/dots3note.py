"""dots3-note: latent attention throughout, sparse in the dense layers and sliding in the others."""

from dataclasses import replace

from refengine.kernels.jit import Floats
from refengine.kernels.spec.kernel_set import Kernels
from refengine.memory.layout import AttentionShape, LayerShape, Layout

from .decoder import Block, Decoder
from .deepseek2 import feed_forward
from .hyperparameters import Hyperparameters
from .latent import Indexer, LatentAttention, indexer_shape, latent_shape
from .layers import Linear, RmsNorm


class GatedAttention(LatentAttention):
    def __init__(self, hp: Hyperparameters, layer: int, shape: LayerShape, sliding: bool) -> None:
        indexer = None if sliding else Indexer(hp, layer, indexer_shape(hp, hp.rope(neox=False)))
        super().__init__(hp, layer, shape, indexer=indexer, suffix="_swa" if sliding else "")
        self.k_norm = RmsNorm(hp, f"blk.{layer}.attn_k_norm", self.rope.n_rot)
        self.gate = Linear(hp.file, f"blk.{layer}.attn_gate", hp.n_embd, self.n_head)

    def finish_key(self, ops: Kernels, turning: Floats) -> Floats:
        return self.k_norm(ops, turning)

    def finish_heads(self, ops: Kernels, heads: Floats, x: Floats) -> Floats:
        ops.mul(heads, ops.sigmoid(self.gate(ops, x))[..., None])  # one gate for each head
        return heads


class Dots3Note(Decoder):
    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        sliding, rope = hp.sliding_layers(), hp.rope(neox=False)
        dense = [layer for layer in hp.layers if layer not in sliding]
        indexed = [i for i in hp.layers if hp.of_layer("attention.indexer.types", i, least=0)]
        hp.refuse("indexers in other layers than the dense ones", indexed != dense)
        hp.refuse("no sliding window", not hp.window())
        sliding_rope = replace(rope, freq_base=hp.get("rope.freq_base_swa", float))
        sliding_shape = latent_shape(hp, sliding_rope, "_swa")
        return {
            "mla": AttentionShape(dict.fromkeys(dense, latent_shape(hp, rope))),
            "indexer": AttentionShape(dict.fromkeys(dense, indexer_shape(hp, rope))),
            "swa": AttentionShape(dict.fromkeys(sliding, sliding_shape), hp.window()),
        }

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        sliding = layer in self.layout["swa"].layers
        attention = GatedAttention(hp, layer, self.shape_of(layer), sliding)
        return Block(hp, layer, attention, feed_forward(hp, layer))
