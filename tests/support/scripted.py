"""A tiny model with the special tokens of real families, and a way to dictate what it writes."""

import numpy as np

from refengine import Model

from .models import TOKENS, rewritten

CONTROL = """[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] <|python_tag|> <|start|> <|channel|>
<|message|> <|constrain|> <|end|> <|return|> <|call|>""".split()
ADDED = "<think> </think> <tool_call> </tool_call>".split()  # as Qwen has them: shown as text


def with_special_tokens(talking_model, path):
    metadata = Model.load(talking_model).metadata
    tokens, kinds = list(metadata["tokenizer.ggml.tokens"]), metadata["tokenizer.ggml.token_type"]
    kinds, new = kinds.tolist(), slice(len(TOKENS), len(TOKENS) + len(CONTROL + ADDED))
    tokens[new], kinds[new] = CONTROL + ADDED, [3] * len(CONTROL) + [4] * len(ADDED)
    changes = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": kinds}
    return rewritten(talking_model, path, changes)


def writing(model, text):
    """Options under which the model writes this text and ends, as far as a grammar lets it."""
    tokenizer, start = model.tokenizer, []
    pieces = [tokenizer.piece(id, special=True) for id in range(model.n_vocab)]

    def processor(tokens, logits):
        start[:] = start or [len(tokens)]
        rest = text.encode()[sum(len(pieces[id]) for id in tokens[start[0] :]) :]
        wanted = [len(piece) * rest.startswith(piece) for piece in pieces]
        wanted[tokenizer.eos] = not rest
        return np.float32(wanted) * 100 + logits

    return {"logits_processor": processor, "temp": 0}
