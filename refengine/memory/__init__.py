"""What a context remembers of the tokens it has seen.

Every kind of memory is some named *leaves* under one `Memory`. There are two sorts of leaf: an
attention cache, with a cell for each token, and a recurrent cache, with a state for each sequence.
In reading order:

cells.py            which token is where: positions, sequences and the search for room
window.py           how far back a token sees
batch.py            the tokens of one decode, the rules they obey and how they are split
layout.py           the leaves that a model needs, and their sizes
storage.py          the keys and values themselves
attention_cache.py  a leaf of cells: streams, planning a decode, deferred shifts and copies
recurrent_cache.py  a leaf of states
memory.py           `ctx.memory`: the leaves as one
"""
