"""Judging an engine's answers against upstream's.

verdicts.py           one step of a scenario
scenario_verdicts.py  a whole scenario
kernel_verdicts.py    one kernel case
results.py            what a verdict can be
checking.py           a whole run
symptoms.py           the kind of a failure
traits.py             what can be said of each step of a golden
causes.py             failures grouped by those two
older.py              the causes that belong to older llama.cpp, known through wrong_step.py
baseline.py           the failures that a project accepts
coverage.py           how much of a run was checked
reports.py, junit.py  the run as text, JSON or JUnit
server_*.py           what `check --url` asks of a server
"""
