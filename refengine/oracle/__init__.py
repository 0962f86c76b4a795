"""Checking an engine, ours or another, against what upstream answered.

scenario.py, kernel_cases.py  the goldens' formats; tiny.py makes their models
protocol.py                   the requests that any engine is sent, and its replies
ours.py, library/, process.py the engines: ours, a build of llama.cpp, and any command
play.py, verdicts.py          putting a golden's questions, and comparing answers
targets.py                    choosing one of those
checking.py, reports.py       a whole run; pytest_plugin.py is the same inside pytest
export.py                     the goldens, for people with a runner of their own
diff.py, fuzz.py              finding where, and finding more
"""
