"""Hide a number in a long text, and ask for it: python passkey.py MODEL [TOKENS]

Beyond the length that a model was trained on it fails, unless self-extend shares out the
positions. SmolLM2 was trained on 8,192 tokens, so try 12000.
"""

import sys

from refengine import Context, Generator, Model

model, n_tokens = Model.load(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1000
filler = "The grass is green. The sky is blue. The sun is yellow. Here we go. "
n_fillers = n_tokens // (len(model.tokenizer.encode(filler * 10)) // 10)
prompt = (
    f"There is a pass key hidden in this text. Remember it.\n{filler * (n_fillers // 4)}"
    f"The pass key is 71432. Remember it. 71432 is the pass key. {filler * (3 * n_fillers // 4)}"
    "\nWhat is the pass key? The pass key is"
)

tokens = model.tokenizer.encode(prompt)
for self_extend in None, (2, 1024):  # factor and width
    ctx = Context(model, n_ctx=len(tokens) + 8)
    answer = Generator(ctx, self_extend=self_extend).complete(tokens, 8, temp=0).read()
    print(f"{len(tokens)} tokens, up to position {ctx.memory.seq_pos_max(0)}: {answer!r}")
