"""`refengine explain`: a real run of the engine, told a step at a time.

tour.py        runs each step, and draws the cells and the mask that it leaves
cache.py       the topics on cells, sequences and shifts
kinds.py       the topics on other kinds of memory
numbers.py     the topics on what lies inside a cell: RoPE, blocks and saved bytes
your_own.py    a scenario, or a real model and a prompt
"""

from . import cache, kinds, numbers

TOPICS = {
    "context-shift": cache.context_shift,
    "sequences": cache.sequences,
    "sliding-window": kinds.sliding_window,
    "mla": kinds.mla,
    "dsa": kinds.dsa,
    "recurrent": kinds.recurrent,
    "self-extend": cache.self_extend,
    "rope": numbers.rope,
    "quantization": numbers.quantization,
    "state": numbers.state,
}
