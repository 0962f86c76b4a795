"""The tiny models that generated scenarios use: one for each architecture and kind of memory."""

from refengine.models.architectures import architectures

from .model import DEFAULT_ARCHITECTURE, TinyModel

# The default comes first, because the fuzzer shrinks a finding towards the first.
VARIANTS = {DEFAULT_ARCHITECTURE: TinyModel()}
for _name, _architecture in architectures().items():
    VARIANTS[_name] = TinyModel(architecture=_name)
    for _kind, _metadata in _architecture.tiny.variants.items():
        VARIANTS[f"{_name}+{_kind}"] = VARIANTS[_name].with_metadata(_metadata)
