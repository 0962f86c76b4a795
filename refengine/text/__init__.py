"""From logits to text. Each feature here is a use of the cache. In reading order:

sampling.py     logits to a token
constraints.py  text that must fit a schema, an expression or a grammar
stream.py       tokens to text, in whole characters and up to a stop string
slot.py         one sequence and the tokens it holds: rewinding, reuse, shifts and checkpoints
completion.py   one request, and what its caller sees of it
reuse.py        which sequence a request gets, and the cached tokens that it starts from
disk_cache.py   conversations that are kept in files once they leave memory
shares.py       how many tokens of each request go into a batch
generator.py    the loop, which serves all requests with one batch a step
speculation.py  checking many drafted tokens in one decode
drafts.py       three ways to draft them
self_extend.py  squeezing positions, so that a model reads more than it was trained on
chat/           a conversation that decodes only what is new, with reasoning and tools
perplexity.py   how well a model predicts a text
"""
