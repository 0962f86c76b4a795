"""DeepSeek V3.2: V3 with an indexer in each layer, which picks the cells that attention reads."""

from refengine.memory.layout import AttentionShape, Layout

from .decoder import Block, Decoder
from .deepseek2 import feed_forward, yarn
from .hyperparameters import Hyperparameters
from .latent import Indexer, LatentAttention, indexer_shape, latent_shape


class Deepseek32(Decoder):
    @staticmethod
    def memory(hp: Hyperparameters) -> Layout:
        rope, _ = yarn(hp)
        return {
            "mla": AttentionShape(dict.fromkeys(hp.layers, latent_shape(hp, rope))),
            "indexer": AttentionShape(dict.fromkeys(hp.layers, indexer_shape(hp, rope))),
        }

    def block(self, hp: Hyperparameters, layer: int) -> Block:
        rope, sharpness = yarn(hp)
        indexer = Indexer(hp, layer, indexer_shape(hp, rope))
        attention = LatentAttention(hp, layer, self.shape_of(layer), sharpness, indexer)
        return Block(hp, layer, attention, feed_forward(hp, layer))
