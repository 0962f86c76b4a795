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
reply_format.py   how each family of models writes its reasoning and its tool calls
reply_grammar.py  that format, as grammars. With reply_constraint.py, they hold a reply to it
reply_parser.py   taking a reply apart as it comes
reply.py          what the caller sees of it
"""
