"""Structured output: text that must fit a JSON Schema, a regular expression or a grammar.

Before each token, a constraint says which tokens could still lead to such a text. The rest are
banned, and the sampler then works as ever. llguidance follows schemas and expressions. Its lexer
would change what a grammar means, so grammars have an engine of their own.

constraint.py   following one text as it is written
json_schema.py  a JSON Schema, as one of llguidance's grammars
references.py   what a `$ref` in it points to
expression.py   a regular expression, likewise
part.py         what those two share
matcher.py      compiling them, first in a child process that may die of it

gbnf.py                reading a grammar in llama.cpp's GBNF
earley.py              following it through characters
token_trie.py          the characters of every token
grammar_constraint.py  following it through tokens
"""
