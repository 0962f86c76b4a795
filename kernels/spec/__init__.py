"""The definition of every kernel: plain loops on one thread, written to be read."""
