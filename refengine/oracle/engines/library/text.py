"""Answering the text requests with the library's tokenizer and samplers."""

from pathlib import Path
from typing import Any

from refengine.oracle.formats import text_requests as requests
from refengine.oracle.formats.protocol import Unsupported

from .binding import Binding
from .launch import Launch
from .session import Weights


class LibraryText:
    OPS = ["tokenize", "detokenize", "sample"]  # llama.h has no way to reach the Jinja engine

    def __init__(self, binding: Binding) -> None:
        self.binding, self.c, self.ffi = binding, binding.c, binding.ffi
        self.weights = Weights(binding, Launch(), vocab_only=True)

    def answer(self, request: requests.TextRequest) -> dict[str, Any]:
        if isinstance(request, requests.Tokenize):
            return {"tokens": self._tokenize(request)}
        if isinstance(request, requests.Detokenize):
            vocab = self._vocab(request.model)
            pieces = (self._piece(vocab, id, request.special) for id in request.tokens)
            return {"text": b"".join(pieces).decode(errors="replace")}
        if isinstance(request, requests.Sample):
            return {"probabilities": self._sample(request)}
        raise Unsupported(f"the request {request.op}")

    def _function(self, name: str) -> Any:
        if not self.binding.has(name):
            raise Unsupported(f"this build has no {name}")
        return getattr(self.c, name)

    def _vocab(self, path: str) -> Any:
        return self._function("llama_model_get_vocab")(self.weights.load(Path(path)))

    def _tokenize(self, request: requests.Tokenize) -> list[int]:
        vocab, text = self._vocab(request.model), request.text.encode()
        adds, parses = request.add_special, request.parse_special
        n = abs(self.c.llama_tokenize(vocab, text, len(text), self.ffi.NULL, 0, adds, parses))
        tokens = self.ffi.new("llama_token[]", n)
        self.c.llama_tokenize(vocab, text, len(text), tokens, n, adds, parses)
        return list(tokens)

    def _piece(self, vocab: Any, id: int, special: bool) -> bytes:
        n = abs(self.c.llama_token_to_piece(vocab, id, self.ffi.new("char[1]"), 0, 0, special))
        piece = self.ffi.new("char[]", n)
        self.c.llama_token_to_piece(vocab, id, piece, n, 0, special)
        return bytes(self.ffi.buffer(piece))

    def _sample(self, request: requests.Sample) -> dict[int, float]:
        c, n_vocab = self.c, len(request.logits)
        chain = self._function("llama_sampler_chain_init")(c.llama_sampler_chain_default_params())
        try:
            for stage in request.samplers:
                c.llama_sampler_chain_add(chain, self._stage(stage, request))
            # Only the draw at the end of a chain is sure to fill in the probabilities.
            c.llama_sampler_chain_add(chain, c.llama_sampler_init_dist(0))
            for token in request.past:
                c.llama_sampler_accept(chain, token)
            rows = [(id, float(logit), 0) for id, logit in enumerate(request.logits)]
            data = self.ffi.new("llama_token_data[]", rows)
            fields = {"data": data, "size": n_vocab, "selected": -1}
            left = self.ffi.new("llama_token_data_array *", fields)
            c.llama_sampler_apply(chain, left)
            return {each.id: each.p for each in left.data[0 : left.size] if each.p != 0}
        finally:
            c.llama_sampler_free(chain)

    def _stage(self, stage: requests.Stage, request: requests.Sample) -> Any:
        options, n_vocab = request.options, len(request.logits)
        name = {"typ_p": "typical", "temperature": "temp"}.get(stage, stage)
        init = self._function(f"llama_sampler_init_{name}")
        n_parameters = len(self.ffi.typeof(init).args)

        # The options of a stage are listed in the order of its function's parameters.
        arguments = [getattr(options, option) for option in requests.STAGES[stage]]
        if stage == "logit_bias":
            biases = [(id, float(bias)) for id, bias in options.logit_bias.items()]
            arguments = [n_vocab, len(biases), self.ffi.new("llama_logit_bias[]", biases)]
        elif stage == "penalties" and n_parameters == 5:  # older builds take no n_vocab
            arguments.insert(0, n_vocab)
        elif stage == "dry":
            assert request.model
            breakers = [self.ffi.new("char[]", each.encode()) for each in arguments.pop()]
            n_ctx_train = [2**20] if n_parameters == 8 else []  # which only older builds take
            vocab = self._vocab(request.model)
            arguments = [vocab, *n_ctx_train, *arguments, breakers, len(breakers)]
        elif stage == "xtc":
            arguments += [options.min_keep, 0]  # and a seed
        elif stage in ("typ_p", "top_p", "min_p"):
            arguments.append(options.min_keep)
        if len(arguments) != n_parameters:
            raise Unsupported(f"this build's llama_sampler_init_{name} takes other arguments")
        return init(*arguments)
