"""What the live tests ask of upstream. These run in its child process."""

import ctypes
import os
from contextlib import closing

import llama_cpp as llama

from refengine.oracle.scenario import Options
from refengine.oracle.upstream.session import Session


def all_logits(model, tokens):
    options = Options(n_ctx=512, type_k="f16", type_v="f16", flash_attn=True)
    with closing(Session(model, options, 2)) as session:
        return session.decode([(token, pos, [0], True) for pos, token in enumerate(tokens)])[1]


def quantize(source, target, type):
    params = llama.llama_model_quantize_default_params()
    params.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{type.upper()}")
    return llama.llama_model_quantize(
        os.fsencode(source), os.fsencode(target), ctypes.byref(params)
    )


def tokenize(model, texts, parse_special):
    vocab = llama.Llama(str(model), vocab_only=True, verbose=False)
    return [vocab.tokenize(text.encode(), add_bos=True, special=parse_special) for text in texts]
