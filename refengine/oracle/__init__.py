"""Checking an engine, ours or another, against what upstream answered.

scenario.py, kernel_cases.py  the goldens' formats; tiny.py makes their models
protocol.py                   the requests that any engine is sent, and its replies
ours.py, library/, process.py the engines: ours, a build of llama.cpp, and any command
play.py, verdicts.py          putting a golden's questions, and comparing answers
checking.py, reports.py       a whole run
diff.py, fuzz.py              finding where, and finding more
"""
