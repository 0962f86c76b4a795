"""DeepSeek V4's compressed cache: a sliding window that also keeps a summary of all before it.

A sequence is cut into *blocks* of `ratio` positions. When a block ends, a layer's *compressor*
sums it up in one row, and a token attends to its window and to the rows of the blocks that have
ended. Until then the block's tokens wait in the *compressor state*. There are three compressors:

csa  compressed sparse attention: blocks of 4, of which an indexer picks a few for each token
hca  heavily compressed attention: blocks of 128, all of which are read
lid  the keys by which that indexer, the lightning indexer, picks

Block b is always row b of its sequence's stream, so the rows need no bookkeeping. The window is
an attention cache, and this package adds only what follows from the blocks. In reading order:

storage.py  one layer's rows and state
cache.py    the sub-cache
shape.py    its layers, and how large it comes out
"""
