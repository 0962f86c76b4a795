"""Checking an engine, ours or another, against what upstream answered.

formats/          the files and messages: goldens, and the protocol that an engine speaks
tiny/             the small seeded models that scenarios run on
engines/          what can answer: our engine, a build of llama.cpp, a command or a server
compare/          verdicts on an engine's answers, and the report of a whole run
search/           where two engines first diverge (diff), new divergences (fuzz), laws (audit)
matrix/           which goldens must exist, and recording them from upstream
documents.py      reading and writing the JSON behind the formats
server_checks.py  the checks of a running server
pytest_plugin.py  the same checks inside pytest
export.py         the goldens, for people with a runner of their own
"""
