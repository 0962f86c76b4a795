"""Any build of llama.cpp as an engine under test.

It aborts on bad input, so all but `builds.py` and `launch.py` runs only in a child process.
"""
