"""One file for each architecture, over shared pieces.

hyperparameters.py  the metadata
decoder.py          what every architecture has: embed, blocks, output
layers.py           norms, matrices and feed-forward networks
attention.py        attention with heads of K and V
latent.py           attention over latent rows (MLA), and the indexer that makes it sparse (DSA)
experts.py          mixtures of experts
step.py             the memory, as a layer sees it

Shapes in comments: T tokens, E embedding width, F feed-forward width, H query heads, K heads of
keys and values, D head size, C channels.
"""
