"""Pieces that several architectures share. Each loads its tensors, and is called as (ops, x).

basic.py      embeddings, norms, matrices and feed-forward networks
attention.py  attention with heads of K and V
latent.py     attention over latent rows (MLA), and the indexer that makes it sparse (DSA)
experts.py    mixtures of experts
"""
