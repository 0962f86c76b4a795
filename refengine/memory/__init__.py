"""What a context remembers of the tokens it has seen. In reading order:

cells.py            which token is where: positions, sequences and the search for free cells
batch.py            the tokens of one decode, the rules they obey and how they are split
storage.py          the keys and values themselves
attention_cache.py  the three together: streams, planning a decode, deferred shifts and copies
memory.py           `ctx.memory`, the face that users see
"""
