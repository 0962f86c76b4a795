"""The fingerprint that decides whether a state on disk may be reused.

A state's bytes do not say what computed them, and one from other weights or settings loads without
complaint. So whatever we reuse unasked is kept with a fingerprint, and any other is a miss.
"""

import hashlib
from pathlib import Path

from refengine.context import Context
from refengine.system.versions import version_of

# These decide how much fits, and no bit of a state. Every other setting counts, a new one too.
_SIZES = "n_ctx_seq", "n_seq_max", "n_ubatch", "kv_unified", "swa_full", "n_rs_seq"


def fingerprint_of(ctx: Context) -> str:
    """Of the weights, adapters, overrides, cache types and quirks, and of our own arithmetic."""
    settings = ctx.settings
    facts = (
        version_of(Path(__file__).parents[1]),
        ctx.model.identity,
        {name: value for name, value in vars(settings).items() if name not in _SIZES},
        settings.n_streams,
        sorted(ctx.quirks),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()
