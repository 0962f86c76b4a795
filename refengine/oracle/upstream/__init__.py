"""The unmodified upstream library, driven through llama-cpp-python's ctypes bindings.

Upstream aborts on bad input, so everything here but `child.py` runs only in a child process.
"""
