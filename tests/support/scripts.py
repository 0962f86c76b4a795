"""Seeded random scripts of decodes and sequence operations, as scenarios without answers."""

import random

from refengine.oracle.formats.scenario import Scenario

N_SEQ = 3


def random_script(seed, unified, n_steps=30, model=None, context=None):
    """It stays away from upstream's defects."""
    rng = random.Random(seed)
    options = {
        "n_ctx": 256 if unified else 256 * N_SEQ,
        "n_ubatch": rng.choice([1, 2, 3, 7, 32, 512]),
        "n_seq_max": N_SEQ,
        "kv_unified": unified,
    }
    ops = ["decode"] * 8 + ["seq_rm"] * 3 + ["seq_add"] * 3 + ["seq_cp"] * 2 + ["clear", "share"]
    if unified:
        ops.append("seq_keep")
    steps = [step for _ in range(n_steps) for step in _steps(rng, rng.choice(ops), unified)]
    return Scenario.model_validate(
        {
            "format": "refengine-scenario",
            "version": 1,
            "about": f"A random script from seed {seed}.",
            "model": {"seed": seed} | (model or {}),
            "context": options | (context or {}),
            "steps": [*steps, {"op": "decode", "batch": [{"seq": 0, "count": 2}]}],
        }
    )


def _steps(rng, op, unified):
    seq, other = rng.sample(range(N_SEQ), 2)
    p0 = rng.choice([-1, rng.randrange(8), rng.randrange(60)])
    span = {"p0": p0, "p1": rng.choice([-1, p0 + rng.randrange(12), p0 + rng.randrange(60)])}
    match op:
        case "decode":
            return [{"op": op, "batch": _batch(rng, unified)}]
        case "share":
            return [
                {"op": "seq_rm", "seq": other},
                {"op": "seq_cp", "seq_src": seq, "seq_dst": other},
                {"op": "decode", "batch": [{"seq": [seq, other], "count": 3}]},
            ][: 3 if unified else 2]
        case "seq_rm":
            return [{"op": op, "seq": rng.choice([seq, seq, seq, -1]), **span}]
        case "seq_cp":
            return [{"op": op, "seq_src": seq, "seq_dst": other, **(span if unified else {})}]
        case "seq_add":
            return [{"op": op, "seq": seq, **span, "delta": rng.randint(-12, 12)}]
        case "seq_keep":
            return [{"op": op, "seq": seq}]
        case _:
            return [{"op": op, "data": rng.random() < 0.5}] if rng.random() < 0.3 else []


def _batch(rng, unified):
    luck = rng.random()
    if luck < 0.08:  # usually a gap or a step back, but an empty sequence may start anywhere
        return [{"seq": rng.randrange(N_SEQ), "count": 2, "pos": rng.randrange(40)}]
    if luck < 0.35:
        # Large enough to fill the cache. When a batch fails halfway, upstream restores the heads
        # of streams other than the first wrongly, so only sequence 0 may overflow its stream.
        return [{"seq": rng.randrange(N_SEQ) if unified else 0, "count": rng.randint(40, 150)}]
    return [
        {
            "seq": rng.randrange(N_SEQ),
            "count": rng.randint(1, 5),
            "logits": rng.choice(["last", "last", "all", "none"]),
        }
        for _ in range(rng.randint(1, 4))
    ]
