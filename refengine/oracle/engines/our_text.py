"""Our answers to the text requests, from the same code that generation uses."""

from functools import lru_cache

import numpy as np

from refengine.oracle.formats import text_requests as requests
from refengine.oracle.formats.protocol import Reply
from refengine.quirks.subclasses import tokenizer_with_quirks
from refengine.text.chat.template import Refused, Template
from refengine.text.sampling import Sampler

_tokenizer = lru_cache(maxsize=2)(tokenizer_with_quirks)  # the recorded answers are upstream's


def answer(request: requests.TextRequest) -> Reply:
    if isinstance(request, requests.Tokenize):
        encode = _tokenizer(request.model).encode
        return Reply(tokens=encode(request.text, request.add_special, request.parse_special))
    if isinstance(request, requests.Detokenize):
        pieces = (_tokenizer(request.model).piece(id, request.special) for id in request.tokens)
        return Reply(text=b"".join(pieces).decode(errors="replace"))
    if isinstance(request, requests.ApplyTemplate):
        return _apply_template(request)
    return _sample(request)


def _apply_template(request: requests.ApplyTemplate) -> Reply:
    template = Template(request.template, bos_token=request.bos_token, eos_token=request.eos_token)
    try:
        text = template.render(
            request.messages, request.tools, request.add_generation_prompt, request.arguments
        )
        return Reply(text=text)
    except Refused as refusal:
        return Reply(raised=str(refusal))


def _sample(request: requests.Sample) -> Reply:
    options = request.options.model_dump()
    options["logit_bias"] = {id: float(bias) for id, bias in request.options.logit_bias.items()}
    if request.options.dry_base < 1:  # llama.h reads it as off, where we would refuse it
        options["dry_multiplier"] = 0
    sampler = Sampler(**options, seed=0)
    # To `Sampler`, an infinite logit means a damaged model. Forbidden tokens go in `ban`.
    logits = np.array([0 if logit == "-inf" else logit for logit in request.logits], np.float32)
    ban = [id for id, logit in enumerate(request.logits) if logit == "-inf"]
    tokenizer = _tokenizer(request.model) if request.model else None
    ids, probabilities = sampler.distribution(logits, request.past, ban, tokenizer)
    return Reply(probabilities=dict(zip(ids.tolist(), probabilities.tolist(), strict=True)))
