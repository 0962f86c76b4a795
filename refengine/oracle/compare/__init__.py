"""Judging an engine's answers against upstream's.

verdicts.py         one step of a scenario
kernel_verdicts.py  one kernel case
checking.py         a whole run, and the baseline of accepted failures
reports.py          the run as text, JSON or JUnit
"""
