"""The KV cache: a sub-cache with a cell for each token. In reading order:

cells.py    which token is where: positions, sequences and the search for free cells
cache.py    the sub-cache: streams, placing a batch, and pending shifts and copies
storage.py  one layer's keys and values
shape.py    the layers of a sub-cache, and how large it comes out
pooled.py   the sub-cache of an indexer that picks blocks of cells
"""
