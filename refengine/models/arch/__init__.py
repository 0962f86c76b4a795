"""One file for each architecture: first the model, and then the recipe of its tiny model.

A file here is found without being listed anywhere. docs/development.md shows how to add one.
"""
