"""Faults to plant in the memory, for `check` and for `audit`."""

# The goldens to run -> (a file of memory/, its text, the fault).
CACHE_FAULTS = {
    "cache/seq_rm": ("attention/cells.py", "(self.pos < p1)", "(self.pos <= p1)"),
    "cache/seq_cp-unified": (
        "attention/cache.py",
        "cells.of(source) & cells.between(p0, p1)",
        "cells.of(source)",
    ),
    "cache/seq_cp-streams": (
        "attention/storage.py",
        "self.take(sources))",
        "[self.take(sources)[0], self.take(targets)[1]])",
    ),
    "cache/seq_keep": ("attention/cache.py", "!= seq], cells.used()", "!= seq], ~cells.of(seq)"),
    "cache/seq_add-unified": (
        "attention/cells.py",
        "shift[chosen] += deltas",
        "shift[chosen] = deltas",
    ),
    "cache/seq_add-streams": ("attention/cache.py", "cells.pos < -delta", "cells.pos <= -delta"),
    "cache/context-shift": ("attention/cache.py", "moved, deltas[moved]", "moved, -deltas[moved]"),
    "cache/seq_div": ("attention/cache.py", "// divisor", "// (divisor + 1)"),
    "cache/clear": (
        "attention/cache.py",
        "tuple(Cells(self.size) for _ in self.streams)",
        "(Cells(self.size), *self.streams[1:])",
    ),
    "cache/full": ("composite.py", "int(each.min()) if", "int(each.max()) if"),
    "cache/invalid": ("batch.py", "pos == last_cached + 1", "pos > last_cached"),
    "cache/slot-search": ("attention/cells.py", "n_used + 2 * n", "len(self)"),
    "cache/splitting": ("batch.py", "max(n_ubatch // len(chosen), 1)", "n_ubatch"),
    "cache/repeated-positions": ("attention/cache.py", '"right")', '"left") + 1'),
    "gemma3/failures-unified-f32": (
        "composite.py",
        "self.attention}) <= 1",
        "self.attention}) <= 2",
    ),
    "gemma3/sequences-unified-f32": (
        "attention/window.py",
        "pos - self.size + 1",
        "pos - self.size",
    ),
    "llama4/sequences-unified-f32": ("attention/window.py", "pos - pos % self.size", "0 * pos"),
    "dots3note/sequences-unified-f32": (  # a copy that skips one sub-cache
        "memory.py",
        "cache: cache.seq_cp(",
        "cache: cache if cache.shape.window else cache.seq_cp(",
    ),
    "minimax-m3/sparse-from-mid-block": (  # blocks counted from the sequence's first position
        "attention/cache.py",
        "position_lists.append(positions)",
        "position_lists.append(positions - positions[0])",
    ),
    "minimax-m3/sparse-far-shift": (  # an indexer whose keys are not shifted
        "attention/storage.py",
        "if not (rope := self.shape.rope):",
        'if not (rope := self.shape.rope) or self.role == "indexer":',
    ),
    "qwen3vl/failures-unified-f32": ("planner.py", "self.composite.has_mrope", "False"),
    "qwen3vl/state-unified-f32": (
        "attention/saving.py",
        "saved.positions, tokens",
        "tokens, tokens",
    ),
    "cases/refused-rollback": ("recurrent/states.py", "0 < p0 <= self.pos < p1", "False"),
    "mamba/sequences-unified-f32": (
        "recurrent/states.py",
        "sources += [old.row,",
        "sources += [0,",
    ),
}

# The fault -> (the golden that catches it, the text in compressed/cache.py, what replaces it).
COMPRESSED_FAULTS = {
    "a block is seen a token late": (
        "long",
        "ratio, counts, np",
        "ratio, counts - ends_a_block, np",
    ),
    "a block is rotated by its end": ("long", "pos - pos % shape.ratio", "pos"),
    "streams share their blocks": (
        "copied",
        "lists.append(stream * n_rows + ",
        "lists.append(",
    ),
    "a copy leaves the blocks out": (
        "copied",
        "a[target], a[source]",
        "a[target], a[target]",
    ),
    "a removal leaves blocks behind": ("copied", "seqs if p0 == 0 else ()", "()"),
    "cutting nothing erases": ("copied", "seqs if p0 == 0 else ()", "seqs"),
    "a load leaves the blocks out": (
        "copied",
        "writes + saving.load(self, tables, seq)",
        "writes + saving.load(self, tables[-3:], seq)",
    ),
    "a load leaves the state out": (
        "copied",
        "writes + saving.load(self, tables, seq)",
        "writes + saving.load(self, tables[:-3], seq)",
    ),
    "a tail can be cut": ("sequences-streams-f32", "bool(is_past_the_end)", "True"),
    "a copy is erased": ("sequences-streams-f32", "self.to_erase - {target}", "self.to_erase"),
}

STATES, POOLED = "memory/recurrent/states.py", "memory/attention/pooled.py"

# The fault's name -> (the goldens to run, the file, its text, the fault).
RECURRENT_FAULTS = {
    "value heads meet the wrong key heads": (
        "qwen35/state-unified-f32",
        "models/layers/delta_net.py",
        "value_heads % self.heads.n_key",
        "value_heads // self.heads.n_key",
    ),
    "a state is loaded transposed": (
        "qwen35/state-unified-f32",
        "memory/recurrent/saving.py",
        "by_channel.swapaxes(1, 2)",
        "by_channel.reshape(-1, depth, n_channels)",
    ),
    "a rollback moves only the position": (
        "qwen35/rollback-unified-f32",
        STATES,
        "replace(found[-1], seqs=self.seqs)",
        "replace(found[-1], seqs=self.seqs, row=self.row)",
    ),
    "a shared state rolls back": (
        "lfm2/rollback-unified-f32",
        STATES,
        "found and len(self.seqs) == 1",
        "found",
    ),
    "a tail is split": ("lfm2/rollback-streams-f32", "memory/batch.py", "if n_tail:", "if False:"),
    "a block is rotated to its last position": (
        "qwen4exp/sequences-unified-f32",
        POOLED,
        "positions.take(blocks[:, 0])",
        "positions.take(blocks[:, -1])",
    ),
    "an n-gram reaches before its sequence": (
        "qwen4exp/sequences-streams-f32",
        POOLED,
        "found < 0",
        "found < -1",
    ),
    "the second conv state is not loaded": (
        "qwen4exp/state-unified-f32",
        "memory/recurrent/saving.py",
        "for tensor, array in tensors]",
        "for tensor, array in tensors if 'PLE' not in tensor.label]",
    ),
}
