"""The KV cache: a sub-cache with a cell for each token. In reading order:

cells.py        which token is where: positions, sequences and the search for free cells
window.py       how far back a token sees
cache.py        the sub-cache: streams, placing a batch, and pending shifts and copies
storage.py      one layer's keys and values
layer_shape.py  what one layer keeps for a token
shape.py        the layers of a sub-cache, and how large it comes out
pooled.py       the sub-cache of an indexer that picks blocks of cells
saving.py       to and from saved state
"""
