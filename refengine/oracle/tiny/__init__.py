"""Small models with seeded weights. A scenario stores the recipe, and not the file.

model.py       from a recipe to a GGUF file
own_file.py    a file that a scenario names instead
seeded.py      numbers that are the same on every platform
variants.py    one recipe for each architecture and kind of memory
vocabulary.py  a small tokenizer, for loaders that need one
"""
