"""One file for each architecture, over shared pieces.

arch/               the architectures; llama.py follows a token from its id to its logits
ops/                all that a model may compute with
layers/             norms, matrices, experts: what several architectures share
decoder.py          what the engine asks of a decoder
encoder.py          what an encoder has; arch/bert.py is one
embedding_input.py  an embedding model's prompt, pair, token types and longest text
pooling.py          from the vectors of a text's tokens to its embedding
hyperparameters.py  the metadata
overrides.py        what a user sets in place of it
recipe.py           how an architecture describes its tiny model, for tests and goldens
architectures.py    finding an architecture by its name
obstacles.py        all that keeps us from running a file
model.py            `Model`: a file, loaded

Shapes in comments: T tokens, E embedding width, F feed-forward width, H query heads, K heads of
keys and values, D head size, C channels.
"""
