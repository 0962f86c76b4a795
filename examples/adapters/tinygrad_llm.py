"""A basic adapter for the model code of tinygrad's `llm` app. See docs/oracle/check-a-port.md.

    pip install tinygrad==0.13.0
    refengine check --engine "python examples/adapters/tinygrad_llm.py" --timeout 300

On a CPU tinygrad compiles with clang. Version 14 lacks BF16; `CC=clang-19` names a later one.
"""

import json
import sys
from functools import lru_cache
from typing import Any

from tinygrad import Tensor, TinyJit, UOp
from tinygrad.llm.model import Transformer

HELLO = {
    "protocol": 1,
    "name": "tinygrad",
    "basic": True,
    # Those of the models that the app offers, and that its loader names.
    "architectures": "llama qwen2 qwen3 qwen3moe qwen35 qwen35moe deepseek2 glm4moe".split(),
    "weight_types": "f32 f16 bf16 q4_0 q4_1 q5_0 q5_1 q8_0 q4_k q5_k q6_k iq4_xs".split()
    + "iq2_s iq3_xxs iq3_s mxfp4 q1_0".split(),
    "arithmetic": {"activations": "exact", "sums": "f16"},  # it casts the weights to F16
}
CHUNK = 32  # as in `Transformer.generate`


@lru_cache(maxsize=1)  # tracing a model takes seconds, so the next `open` of it starts over instead
class Sequence:
    """As `Transformer.generate`, which gives only a sampled token, but ending at the logits."""

    def __init__(self, path: str, n_ctx: int) -> None:
        self.model, _ = Transformer.from_gguf(path, n_ctx)
        self.prefill, self.rollout = TinyJit(self.forward), TinyJit(self.forward)

    def forward(self, tokens: Tensor, start: UOp) -> Tensor:
        x = self.model.token_embd(tokens).float()
        for block in self.model.blk:
            x = block(x, start)
        return self.model.output(self.model.output_norm(x))[:, -1, :].contiguous().realize()

    def decode(self, ids: list[int], pos: int) -> list[float]:
        if pos == 0:
            for reset in (op for block in self.model.blk for op in block._state_reset_ops()):
                reset.realize()
        size = 1 if self.model.has_recurrent_block else CHUNK
        for i in range(0, len(ids), size):
            chunk = ids[i : i + size]
            start = UOp.variable("start_pos", 0, self.model.max_context - 1).bind(pos + i)
            if len(chunk) == 1:
                logits = self.rollout(Tensor([chunk]), start)
            else:
                padded = Tensor([chunk + [0] * (CHUNK - len(chunk))])
                n = UOp.variable("toks", 1, CHUNK).bind(len(chunk))
                logits = self.prefill(padded[:, :n].contiguous(), start)
        return logits.flatten().tolist()


for line in sys.stdin:
    request = json.loads(line)
    reply: dict[str, Any] = {}
    if request["op"] == "hello":
        reply = HELLO
    elif request["op"] == "open":
        try:
            sequence = Sequence(request["model"], request["context"]["n_ctx"])
        except KeyError as missing:  # a refusal, unlike a wrong answer, misleads nobody
            reply = {"unsupported": f"a file without {missing}"}
    else:
        tokens = request["tokens"]
        logits = sequence.decode([token["id"] for token in tokens], tokens[0]["pos"])
        reply = {"logits": [logits] if tokens[-1]["logits"] else []}
    print(json.dumps(reply), flush=True)
