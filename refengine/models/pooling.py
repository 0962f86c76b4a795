"""Pooling: how the vectors of a text's tokens become one embedding, or a classifier's scores."""

import numpy as np

from refengine.errors import ModelError
from refengine.kernels.jit import Floats
from refengine.kernels.spec.experts import Routing

from .hyperparameters import Hyperparameters
from .layers.basic import Linear
from .ops import Activation, Ops
from .ops.activation import numbers_of

POOLING_TYPES = "none", "mean", "cls", "last", "rank"  # in the order of llama_pooling_type


class Pooling:
    """name: one of POOLING_TYPES, or None for the file's.

    The matrix cls.output is a classifier, with a row for each label. But in a decoder it may
    instead project every token's vector, to the size embedding_length_out.
    """

    def __init__(self, hp: Hyperparameters, name: str | None, is_encoder: bool) -> None:
        file, self.is_encoder = hp.file, is_encoder
        if reason := file.get("refengine.embedding.refusal", str, ""):
            raise ModelError(f"its embeddings cannot be computed: {reason}")
        self.n_embd = hp.count("embedding_length_out", hp.n_embd)  # of the result
        has_matrix = "cls.output.weight" in file
        self.projection = None
        if has_matrix and not is_encoder:
            if file.shape("cls.output.weight") == (self.n_embd, hp.n_embd):
                self.projection = Linear(file, "cls.output", hp.n_embd, self.n_embd)
        hp.refuse("embedding_length_out", self.n_embd != hp.n_embd and not self.projection)

        can_rank = has_matrix and not self.projection
        usual = "rank" if can_rank else "mean" if is_encoder else "last"
        self.name = _named_in_file(hp, usual) if name is None else name
        if self.name == "rank":
            if not can_rank:
                raise ModelError("rank pooling needs a classifier (cls.output), and there is none")
            self._load_classifier(hp)

    def _load_classifier(self, hp: Hyperparameters) -> None:
        if self.is_encoder and "cls.weight" not in hp.file:
            raise ModelError(
                "the classifier lacks BERT's pooler (cls.weight), which llama.cpp's converter "
                "drops, so its scores would be wrong: load the Hugging Face checkpoint instead"
            )
        # DistilBERT is stored as a BERT without token types, and its head has a ReLU.
        is_distilled = self.is_encoder and "token_types.weight" not in hp.file
        activation = hp.get("classifier.activation", str, "relu" if is_distilled else "tanh")
        hp.refuse(f"the classifier activation {activation!r}", activation != "tanh")
        by_mean = hp.get("classifier.pooling_type", int, -1) == POOLING_TYPES.index("mean")
        hp.refuse("mean pooling before a classifier", by_mean)
        hp.refuse("a norm in the classifier", "cls.norm.weight" in hp.file)
        self.n_embd = len(hp.get("classifier.output_labels", list, [])) or 1
        hp.refuse("a softmax over one label", self.n_embd == 1 and not self.is_encoder)
        self.has_sigmoid = hp.file.get("refengine.embedding.sigmoid", bool, False)
        self.dense = None  # BERT's pooler
        if "cls.weight" in hp.file:
            self.dense = Linear(hp.file, "cls", hp.n_embd, hp.n_embd)
        self.classifier = Linear(hp.file, "cls.output", hp.n_embd, self.n_embd)

    def __call__(self, ops: Ops, x: Floats, n_prompt: int) -> Floats:
        """One text's vectors [T, E] -> [n_embd], or with "none" [T, n_embd].

        n_prompt: how many tokens at the start do not count towards an embedding.
        """
        if self.projection:
            x = numbers_of(self.projection(ops, Activation(x)))
        match self.name:
            case "mean":
                return x[n_prompt:].mean(axis=0, dtype=np.float64).astype(np.float32)
            case "cls":
                return x[n_prompt]
            case "last":
                return x[-1]
            case "rank":  # in a decoder, only the last token has seen the whole text
                return self._scores(ops, Activation(x[:1] if self.is_encoder else x[-1:]))
        return x

    def _scores(self, ops: Ops, x: Activation) -> Floats:  # [1, E] -> [n_labels]
        if self.dense:
            x = self.dense(ops, x)
            ops.soft_cap(x, 1.0)  # tanh
        scores = self.classifier(ops, x)
        if self.is_encoder:
            return numbers_of(ops.sigmoid(scores) if self.has_sigmoid else scores)[0]
        # A decoder's scores are probabilities. The router's softmax has the same bits on any CPU.
        everyone = Routing(self.n_embd, softmax=True)
        labels, shares = map(numbers_of, ops.route(scores, np.zeros(self.n_embd, "f4"), everyone))
        return shares[0, labels[0].argsort()]


def _named_in_file(hp: Hyperparameters, usual: str) -> str:
    number = hp.get("pooling_type", int, -1)
    hp.refuse(f"the pooling type {number}", not -1 <= number < len(POOLING_TYPES))
    return usual if number < 0 else POOLING_TYPES[number]
