"""A port to test the oracle on: our engine behind the protocol, with a flaw. port.py FLAW [KERNELS]

exact-f32, exact-f16 and exact-bf16 are no flaws, but other arithmetic. With those, and with
`undeclared`, it does not say what its arithmetic is.
"""

import json
import os
import sys
from functools import partialmethod
from pathlib import Path

from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.formats.protocol import Request, from_base64, to_base64
from refengine.quirks.names import QUIRKS

flaw = sys.argv[1]
engine = OurEngine(*sys.argv[2:], quirks=[flaw] if flaw in QUIRKS else [])

if flaw.startswith("exact-"):
    import runpy

    import refengine.context
    import refengine.oracle.engines.ours

    other = runpy.run_path(str(Path(__file__).with_name("other_arithmetic.py")))
    kernel_set = other["kernel_sets"](flaw.removeprefix("exact-"))
    refengine.context.kernel_set = refengine.oracle.engines.ours.kernel_set = kernel_set
if flaw == "other-pairing":
    from refengine.models.hyperparameters import Hyperparameters

    rope = Hyperparameters.rope
    Hyperparameters.rope = lambda hp, neox, **more: rope(hp, not neox, **more)
if flaw == "other-cells":
    from refengine.memory.attention.cache import AttentionCache

    def from_the_end(cells, n, window):
        return cells.available(window).nonzero()[0][-n:].astype("i4")

    AttentionCache.place = partialmethod(AttentionCache.place, find_slots=from_the_end)

for line in sys.stdin:
    request = Request.model_validate_json(line).root
    if request.op == "hello":
        hello = {"protocol": 1, "name": "a port"}
        if not flaw.startswith(("exact-", "undeclared")):
            hello["arithmetic"] = engine.capabilities().arithmetic.model_dump()
        print(json.dumps(hello | {"architectures": [], "kernels": []} if flaw == "idle" else hello))
        sys.stdout.flush()
        continue
    if flaw == "reversed-shift" and request.op == "seq_add":
        reply = engine.ask(request)
        next(iter(engine.ctx.composite.caches.values())).cells_of(request.seq).shift *= -1
    else:
        reply = engine.ask(request)
    if request.op == "decode" and reply.logits:
        match flaw:
            case "crash":
                print("out of luck", file=sys.stderr, flush=True)
                os._exit(3)
            case "rubbish":
                print("\x1b[2Jloading...", flush=True)
            case "nan":
                reply.logits[0][5] = float("nan")
            case "other-order":
                for tensor in reply.tensors or ():
                    if tensor.name in ("Qcur", "Kcur"):
                        pairs = from_base64(tensor.data).view("f4").reshape(-1, 2)
                        tensor.data = to_base64(pairs[:, ::-1].tobytes())
            case "shape":
                reply.logits[0].pop()
    print(json.dumps(reply.model_dump(exclude_none=True)), flush=True)
