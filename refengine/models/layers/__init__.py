"""Pieces that several architectures share. Each loads its tensors, and is called as (ops, x).

Plain attention and the feed-forward network are in ../arch/llama.py.

basic.py              embeddings, norms and matrices
lora.py               what LoRA adapters add to a matrix
latent.py             attention over latent rows (MLA), and the indexer that makes it sparse (DSA)
experts.py            mixtures of experts
delta_net.py          Gated DeltaNet, a recurrent layer
compressed.py         DeepSeek V4's attention over a window and compressed blocks
hyper_connections.py  several residual streams, as DeepSeek V4 mixes them
hyper_streams.py      the same, as qwen4exp mixes them
ngram_embedding.py    qwen4exp's embedding of the last few tokens
"""
