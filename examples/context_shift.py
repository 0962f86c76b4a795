"""Write more tokens than the cache holds: python context_shift.py MODEL"""

import sys

from refengine import Context, Model

model = Model.load(sys.argv[1])
ctx = Context(model, n_ctx=256)
prompt = model.tokenizer.encode("Once upon a time")
logits = ctx.decode(prompt)

written = []
for _ in range(300):
    if ctx.memory.seq_pos_max(0) + 1 == ctx.n_ctx:
        keep, drop = len(prompt), 128
        ctx.memory.seq_rm(0, keep, keep + drop)  # llama_memory_seq_rm
        ctx.memory.seq_add(0, keep + drop, -1, -drop)  # llama_memory_seq_add closes the gap
    written.append(int(logits[0].argmax()))
    logits = ctx.decode(written[-1:])  # llama_decode turns the shifted keys first

print(model.tokenizer.decode(prompt + written))
