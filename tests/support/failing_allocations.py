"""Fail each allocation of a decode in turn. It needs failing_malloc.c in LD_PRELOAD.

The arguments name tiny models. For each and for each kind of decode, it prints a line of counts.
"""

import ctypes
import faulthandler
import json
import sys
from itertools import count

from refengine import Context, Error
from refengine.oracle.tiny.variants import VARIANTS

fail_allocation = ctypes.CDLL(None).fail_allocation

# The decodes of one token that come before, and then the tokens of the one that fails.
DECODES = {
    "prompt": (0, 20),
    "captured": (0, 1),
    "first replay": (1, 1),
    "replayed": (2, 1),
    "after a shift": (2, 1),
}


def prepared(ctx, kind):
    """Another client's token goes last, so that stale activations would be that one's."""
    ctx.memory.clear()
    ctx.kernels._graphs.clear()
    ctx.decode([3, 4, 5], logits="none")
    for token in range(DECODES[kind][0]):
        ctx.decode([9 + token], seq=1)
    if kind == "after a shift" and ctx.memory.can_shift():
        ctx.memory.seq_add(0, 0, -1, 2)


def sweep(ctx, kind):
    tokens = list(range(7, 7 + DECODES[kind][1]))
    prepared(ctx, kind)
    before, expected = ctx.save_state(), ctx.decode(tokens).tobytes()
    after, n_errors = ctx.save_state(), 0
    for n in count(1):
        prepared(ctx, kind)
        fail_allocation(n)
        try:
            logits = ctx.decode(tokens)
        except Error:
            logits = None
        finally:
            was_reached = not fail_allocation(0)
        if logits is None:
            n_errors += 1
            assert ctx.save_state() == before, f"{kind}: failure {n} changed the memory"
            logits = ctx.decode(tokens)
        assert logits.tobytes() == expected, f"{kind}: failure {n} gave wrong logits"
        assert ctx.save_state() == after, f"{kind}: failure {n} left a wrong cache"
        if not was_reached:
            return {"kind": kind, "allocations": n - 1, "errors": n_errors}


if __name__ == "__main__":
    faulthandler.enable()
    for name in sys.argv[1:]:
        model = VARIANTS[name].load()[0]
        ctx = Context(model, n_ctx=512, n_seq_max=2, n_threads=1)
        for kind in DECODES:
            for _ in range(2):  # so that all is compiled
                prepared(ctx, kind)
                ctx.decode([7] * DECODES[kind][1])
            print(json.dumps({"model": name} | sweep(ctx, kind)), flush=True)
