"""Finding an architecture by its name in GGUF."""

import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module

from refengine.errors import ModelError
from refengine.memory.protocol import Layout
from refengine.weights.gguf_file import GgufFile

from . import arch
from .decoder import Architecture, Decoder
from .encoder import Encoder
from .hyperparameters import Hyperparameters


@cache
def _defined() -> Mapping[str, type[Architecture]]:
    """Every class in arch/ that gives itself a `name`."""
    found = {}
    for file in pkgutil.iter_modules(arch.__path__):
        for value in vars(import_module(f"{arch.__name__}.{file.name}")).values():
            if isinstance(value, type) and issubclass(value, Architecture):
                if "name" in vars(value):
                    found[value.name] = value
    return dict(sorted(found.items()))


def architectures() -> dict[str, type[Decoder]]:
    """The decoders that we can run. Each has a tiny model and goldens."""
    return {name: each for name, each in _defined().items() if issubclass(each, Decoder)}


def architecture_of(file: GgufFile) -> type[Decoder | Encoder]:
    known = {name: each for name, each in _defined().items() if issubclass(each, Decoder | Encoder)}
    if (name := file.get("general.architecture", str)) not in known:
        listed = ", ".join(known)
        raise ModelError(f"the architecture {name!r} is not implemented (these are: {listed})")
    return known[name]


def is_encoder(name: str) -> bool:
    return issubclass(_defined().get(name, Architecture), Encoder)


def read_layout(file: GgufFile) -> Layout:
    """This works for some architectures that we cannot run."""
    architecture = _defined().get(file.get("general.architecture", str)) or architecture_of(file)
    return architecture.memory(Hyperparameters(file))


def can_roll_back(file: GgufFile) -> bool:
    return _defined()[file.get("general.architecture", str)].rolls_back
