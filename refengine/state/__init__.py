"""Saved state, in upstream's bytes.

format.py    bytes to and from a `Saved`, which knows nothing of a context
transfer.py  a `Saved` to and from a context's memory
"""
