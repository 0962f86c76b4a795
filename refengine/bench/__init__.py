"""Timing our engine and upstream on the same work, taking turns."""
