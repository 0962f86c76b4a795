"""Six stories from one prompt, four at a time: python parallel.py MODEL

The prompt is decoded once, and every sequence shares its cells. Each step is one batch with a
token for each story, and when a story ends the next takes over its sequence.
"""

import sys

from refengine import Context, Generator, Model

ctx = Context(Model.load(sys.argv[1]), n_ctx=512, n_seq_max=4, kv_unified=True)
generator = Generator(ctx)
stories = [generator.complete("Once upon a time", 20 + 8 * i, seed=i) for i in range(6)]

for story in stories:  # reading one moves them all on
    print(f"{story.read()!r}, reusing {story.usage.n_reused} tokens of the prompt")
