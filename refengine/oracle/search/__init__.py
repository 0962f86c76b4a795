"""Looking for divergences that no golden holds.

audit/          laws that any right cache obeys, on any model
diff.py         the first step, layer and tensor at which two engines differ
traces.py       pairing their tensors
any_model.py    a model that only they can run
kernel_diff.py  the values in which a kernel's result differs
fuzz.py         random scenarios, shrunk when they fail
strategies.py   what the fuzzer draws them from
"""
