"""What must be true of any right cache."""

from collections.abc import Collection

# A finding is put under the last of these whose calls it needs.
LAWS = {
    "split": "how a prompt is split into calls and micro-batches does not matter",
    "neighbours": "other sequences do not matter, in one stream or in several",
    "removal": "removing a tail and decoding it again changes nothing",
    "shift": "a translation changes nothing where the model allows one, and shifts add up",
    "copy": "a copy continues as its source would, whatever happens to either",
    "state": "saving and loading changes nothing",
    "clear": "a cleared context or sequence is a fresh one",
    "failure": "a refused or failed call changes nothing",
}


def law_broken(involved: Collection[str]) -> str:
    return next((law for law in reversed(LAWS) if law in involved), "split")
