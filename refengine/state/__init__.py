"""Saved state, in upstream's bytes. Each kind of sub-cache writes and reads its own part.

format.py    the containers around those parts: bytes to and from a `Saved`
transfer.py  a `Saved` to and from a context's memory
"""
