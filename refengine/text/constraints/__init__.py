"""Structured output: text that must fit a JSON Schema, a regular expression or a grammar.

Before each token, a constraint says which tokens could still lead to such a text. The rest are
banned, and the sampler then works as ever. llguidance follows schemas and expressions. Its lexer
would change what a grammar means, so grammars have an engine of their own.

constraint.py    following one text as it is written
json_schema.py   checking a JSON Schema, and bringing it into a plain form
references.py    what a `$ref` in it points to
json_grammar.py  that form, as a grammar in llguidance's Lark
json_members.py  its rules for an object's properties
json_numbers.py  its numbers
json_strings.py  its strings
json_pattern.py  a string's `pattern`
formats.py       a string's `format`
repeats.py       barring an item or a key that has come before, which no grammar can do
lark.py          writing Lark
expression.py    a regular expression, as one of llguidance's grammars
part.py          what schemas and expressions share
matcher.py       compiling them, first in a child process that may die of it

gbnf.py                reading a grammar in llama.cpp's GBNF
earley.py              following it through characters
token_trie.py          the characters of every token
grammar_constraint.py  following it through tokens
"""
