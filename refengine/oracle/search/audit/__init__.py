"""Holding an engine to laws that any right cache obeys. No reference is needed.

laws.py         the laws
facts.py        the little that is read from the model's file
history.py      what a sequence has been through, and the plain way to recompute it
ledger.py       what each call must do to the sequences
player.py       making calls on the engine
measuring.py    the engine's noise, and whether the model notices its context
judging.py      whether a list of calls breaks a law
generating.py   random lists of calls
shrinking.py    the fewest calls that still break it
known.py        telling upstream's known defects from new ones
auditor.py      the search as a whole
describing.py   a finding, as text and as a scenario
"""
