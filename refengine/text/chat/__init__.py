"""From messages to a prompt, and from the text that follows to a reply. In reading order:

conversation.py   `Chat`: the messages, and the reply that is being written
messages.py       checking messages and tools
template.py       the model's Jinja program, in a sandbox
clock.py          the date that it is given
abilities.py      what that program can show
stand_ins.py      rewriting messages for a program that lacks a role or a field
escapes.py        keeping a message from spelling a special token
prompt_format.py  all of those together: messages to text
turns.py          text to tokens, so that only what is new is decoded

tags.py              how each family of models marks its reasoning
call_formats.py      how it writes tool calls, which is learnt from its template
reply_format.py      those two, as what may follow a prompt. They are made of patterns.py
parameters.py        what a function's schema allows as each argument
reply_grammar.py     that format as grammars, with argument_grammar.py for the arguments
reply_constraint.py  holding a reply to them, and its content to the caller's schema
reasoning_budget.py  ending reasoning that has gone on for long enough
reply_parser.py      taking a reply apart as it comes, with reader.py and argument_parser.py
reply_stream.py      finding stop strings in the content alone
reply.py             what the caller sees of it
"""
