"""Judging an engine's answers against upstream's.

verdicts.py           one step of a scenario
scenario_verdicts.py  a whole scenario
kernel_verdicts.py    one kernel case
results.py            what a verdict can be
checking.py           a whole run
reports.py            the run as text, JSON or JUnit
"""
