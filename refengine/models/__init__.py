"""One file for each architecture, over the shared pieces in `layers.py`."""
