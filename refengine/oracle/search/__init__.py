"""Looking for divergences that no golden holds.

diff.py        the first step, layer and tensor at which an engine and ours differ
fuzz.py        random scenarios, shrunk when they fail
strategies.py  what the fuzzer draws them from
"""
