"""The sub-cache for recurrent layers: one state for each sequence, however long it is.

states.py   which sequence has which state, and the rows that a micro-batch reads and writes
cache.py    the sub-cache
storage.py  one layer's conv states and SSM states
shape.py    the layers of a sub-cache, and how large it comes out
"""
