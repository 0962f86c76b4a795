"""Any build of llama.cpp as an engine under test.

It aborts on bad input, so everything here but `finding.py` runs only in a child process.
"""
