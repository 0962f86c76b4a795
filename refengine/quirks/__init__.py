"""Upstream's known defects. docs/defects.md has a reproduction of each.

By default we do what llama.h, the mathematics and a model's makers say. Naming a quirk reproduces
the defect instead, and agreeing with upstream then is what proves the diagnosis.

Each defect is a small subclass of the right code, which knows nothing of it.

names.py       the names, and what each means
subclasses.py  which subclasses a name stands for, and how an object gets them
attention.py   defects of the attention cache
recurrent.py   defects of the recurrent cache
compressed.py  defects of the compressed cache
planner.py     defects in how a decode is planned
transfer.py    defects in how a state is saved and loaded
vocabulary.py  defects of the tokenizer
"""
