"""What the live tests ask of upstream. These run in its child process."""

import os
from contextlib import closing

import numpy as np

from refengine.bench.upstream_runner import pinned_binding
from refengine.oracle.engines.library.session import Session
from refengine.oracle.formats.scenario import Options


def _decode(session, tokens, seq=0):
    start = session.call("seq_pos_max", seq) + 1
    code, logits = session.decode([(t, pos, [seq], True) for pos, t in enumerate(tokens, start)])
    assert code == 0
    return logits


def all_logits(model, tokens, cache="f16", n_ubatch=512):
    options = Options(n_ctx=512, n_ubatch=n_ubatch, type_k=cache, type_v=cache, flash_attn=True)
    with closing(Session(pinned_binding(), model, options, 2)) as session:
        return _decode(session, tokens)


class _Overridden(Session):
    def __init__(self, model, options, rope):
        self.rope = dict(rope)
        super().__init__(pinned_binding(), model, options, 1)

    def _params(self, options, n_threads):
        params = super()._params(options, n_threads)
        for name, value in self.rope.items():
            if name == "rope_scaling_type":
                value = getattr(self.c, f"LLAMA_ROPE_SCALING_TYPE_{value.upper()}")
            setattr(params, name, value)
        return params


def adapted_logits(model, options, tokens, start=0, lora=(), rope=(), shift=0):
    """With (file, scale) pairs and RoPE's overrides. The last token is decoded after a shift."""
    with closing(_Overridden(model, Options(**options), rope)) as session:
        c = session.c
        adapters = [c.llama_adapter_lora_init(session.model, os.fsencode(path)) for path, _ in lora]
        if not all(adapters):
            return None
        scales = [scale for _, scale in lora]
        assert c.llama_set_adapters_lora(session.ctx, adapters, len(adapters), scales) == 0
        code, logits = session.decode([(t, p, [0], True) for p, t in enumerate(tokens[:-1], start)])
        assert code == 0
        if shift:
            session.call("seq_add", 0, -1, -1, shift)
        return np.concatenate([logits, _decode(session, tokens[-1:])])


def save(model, options, tokens, following, seq, folder):
    """Write a state as a buffer and as a file. Return the logits of what follows it."""
    with closing(Session(pinned_binding(), model, Options(**options), 1)) as session:
        _decode(session, tokens)
        (folder / "buffer").write_bytes(session.save(seq))
        c, path = session.c, os.fsencode(folder / "file")
        if seq is None:
            assert c.llama_state_save_file(session.ctx, path, tokens, len(tokens))
        else:
            assert c.llama_state_seq_save_file(session.ctx, path, seq, tokens, len(tokens))
        return _decode(session, following)


def resume(model, options, following, seq, folder):
    """The logits after loading each of those two, and the file's tokens."""
    with closing(Session(pinned_binding(), model, Options(**options), 1)) as session:
        assert session.load((folder / "buffer").read_bytes(), seq)
        from_buffer = _decode(session, following, seq or 0)
        session.call("clear", True)
        c, path = session.c, os.fsencode(folder / "file")
        tokens, n = session.ffi.new("llama_token[999]"), session.ffi.new("size_t *")
        if seq is None:
            assert c.llama_state_load_file(session.ctx, path, tokens, 999, n)
        else:
            assert c.llama_state_seq_load_file(session.ctx, path, seq, tokens, 999, n)
        return from_buffer, _decode(session, following, seq or 0), list(tokens[0 : n[0]])


def tokenize(model, texts, parse_special):
    c, ffi = pinned_binding().c, pinned_binding().ffi
    params = c.llama_model_default_params()
    params.vocab_only = True
    loaded = c.llama_model_load_from_file(os.fsencode(model), params)
    vocab, results = c.llama_model_get_vocab(loaded), []
    for text in map(str.encode, texts):
        ids = ffi.new("llama_token[]", 3 * len(text) + 8)
        n = c.llama_tokenize(vocab, text, len(text), ids, len(ids), True, parse_special)
        results.append(list(ids[0:n]))
    c.llama_model_free(loaded)
    return results
