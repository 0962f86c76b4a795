"""The oracle's files and messages.

scenario.py      a golden of calls on a context, with upstream's answer to each
kernel_cases.py  a golden of kernel inputs and outputs
text_*.py        a golden of a tokenizer, a chat template or samplers
goldens.py       finding and reading any of these
protocol.py      the requests that any engine is sent, and its replies
arithmetic.py    how an engine says that it rounds
mismatch.py      how a reply differs from the expected one
"""
