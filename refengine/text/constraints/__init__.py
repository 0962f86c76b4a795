"""Structured output: text that must fit a JSON Schema, a regular expression or a grammar.

Before each token, llguidance says which tokens could still lead to such a text. The rest are
banned, and the sampler then works as ever.

constraint.py   following one text as it is written
json_schema.py  a JSON Schema, as one of llguidance's grammars
references.py   what a `$ref` in it points to
expression.py   a regular expression, likewise
gbnf.py         a grammar in llama.cpp's GBNF, likewise
part.py         what those three share
matcher.py      compiling them, first in a child process that may die of it
"""
