"""The oracle's files and messages.

scenario.py      a golden of calls on a context, with upstream's answer to each
kernel_cases.py  a golden of kernel inputs and outputs
goldens.py       finding and reading either kind
protocol.py      the requests that any engine is sent, and its replies
arithmetic.py    how an engine says that it rounds
documents.py     reading and writing the JSON behind all of these
"""
