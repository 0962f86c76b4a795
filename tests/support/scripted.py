"""A tiny model with the special tokens of real families, and a way to dictate what it writes."""

import codecs
import json

import numpy as np

from refengine import Model
from refengine.text.chat.reply_parser import ReplyParser

from .models import TOKENS, rewritten

CONTROL = """[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] <|python_tag|> <|start|> <|channel|>
<|message|> <|constrain|> <|end|> <|return|> <|call|>""".split()
ADDED = "<think> </think> <tool_call> </tool_call>".split()  # as Qwen has them: shown as text
# A call in a template, where NAME stands for the function's name and `c` is the call.
QWEN_XML = (
    "<tool_call>\n<function=NAME>\n{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)


def with_special_tokens(talking_model, path, control=CONTROL, added=ADDED):
    metadata = Model.load(talking_model).metadata
    tokens, kinds = list(metadata["tokenizer.ggml.tokens"]), metadata["tokenizer.ggml.token_type"]
    kinds, new = kinds.tolist(), slice(len(TOKENS), len(TOKENS) + len(control + added))
    assert new.stop <= len(tokens)
    tokens[new], kinds[new] = control + added, [3] * len(control) + [4] * len(added)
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


def dictated(chat, text, **options):
    """Put a text through a reply's constraint and parser, token by token, with no model to run.

    Returns the reasoning, the content and the calls, and then what the constraint barred of the
    text. That is None if the reply may not end where the text was barred or ran out.
    """
    request, format = chat.request(**options)
    tokenizer = chat._generator.ctx.model.tokenizer
    constraint = request.constraint and request.constraint.fork()
    spellings = [tokenizer.piece(id, special=True) for id in range(tokenizer.n_vocab)]
    by_length = sorted(range(tokenizer.n_vocab), key=lambda id: -len(spellings[id]))
    decoder, rest, pieces = codecs.getincrementaldecoder("utf-8")(), text.encode(), []
    while rest and not (constraint and constraint.is_finished):
        allowed = constraint.allowed() if constraint else np.ones(tokenizer.n_vocab, bool)
        fitting = (id for id in by_length if spellings[id] and rest.startswith(spellings[id]))
        token = next((id for id in fitting if allowed[id] or tokenizer.is_control(id)), None)
        if token is None or not allowed[token] or token in tokenizer.end_of_generation:
            break
        if constraint:
            constraint.accept(token)
        rest = rest[len(spellings[token]) :]
        pieces.append(decoder.decode(tokenizer.piece(token, special=token in request.spelt)))
    parts = parsed(format, pieces)
    assert parts == parsed(format, ["".join(pieces)]) == parsed(format, "".join(pieces))
    return *parts, rest.decode() if not constraint or constraint.is_whole else None


def parsed(format, pieces):
    """The reasoning, the content and the whole calls, whose deltas must come in that order."""
    parser = ReplyParser(format)
    deltas = [delta for piece in pieces for delta in parser.feed(piece)]
    n_whole_calls = parser.n_whole_calls
    deltas += parser.feed("", is_last=True)
    assert parser.n_whole_calls == n_whole_calls  # so none had to wait for the end
    order = [-2 if d.reasoning else -1 if d.content else d.call for d in deltas]
    assert order == sorted(order)

    def joined(field, call=None):
        return "".join(getattr(delta, field) for delta in deltas if delta.call == call)

    whole = range(parser.n_whole_calls)
    calls = [(joined("name", i), json.loads(joined("arguments", i))) for i in whole]
    return joined("reasoning"), joined("content"), calls
