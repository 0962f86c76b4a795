"""Holding an engine to laws that any right cache obeys. No reference is needed.

laws.py          the laws, and which calls they cover
facts.py         the little that is known of the model
history.py       what a sequence has been through, and the plain way to recompute it
ledger.py        what the sequences must hold after each call
player.py        making calls on the engine
measurement.py   the engine's noise, and whether the model notices its context
judge.py         whether a list of calls breaks a law
random_calls.py  the lists that are tried
known.py         telling upstream's known defects from new ones
auditor.py       the search
findings.py      a violation, as text and as a scenario
"""
