"""A version of our own code that nobody has to remember to raise."""

import hashlib
import os
from functools import cache
from pathlib import Path


@cache
def version_of(package: Path) -> str:
    """A digest of the Python source in this folder and below it."""
    files = [
        Path(folder, name)
        for folder, _, names in os.walk(package, followlinks=True)  # a checkout links to kernels/
        for name in names
        if name.endswith(".py")
    ]
    digest = hashlib.sha256()
    for source in sorted(files):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
