"""One hash of the logits of seeded models that, between them, use every family of kernels."""

import hashlib

from refengine import Context
from refengine.kernels.target import LOWERING
from refengine.oracle.tiny.model import TinyModel

_WIDE = {"embedding_length": 256, "feed_forward_length": 256}  # whole K-quant blocks
_MODELS = [
    (TinyModel(type="q4_0", metadata=_WIDE), "q8_0"),
    (TinyModel(type="q5_0", metadata=_WIDE), "q4_0"),
    (TinyModel(type="q4_k", metadata=_WIDE), "f16"),
    (TinyModel(type="q6_k", metadata=_WIDE), "f16"),
    (TinyModel(architecture="gemma4", type="f16"), "f16"),
    (TinyModel(architecture="deepseek32"), "f32"),
    (TinyModel(architecture="mamba2", type="q8_0"), "f32"),
]


def of_logits(kernels="fast"):
    digest = hashlib.sha256()
    for recipe, cache in _MODELS:
        ctx = Context(recipe.load()[0], type_k=cache, type_v=cache, kernels=kernels)
        digest.update(ctx.decode(range(40), pos=1000, logits="all"))
        ctx.memory.seq_add(0, 0, -1, -77)
        for token in range(3):
            digest.update(ctx.decode(token))
    return digest.hexdigest()


if __name__ == "__main__":
    print(LOWERING, of_logits())
