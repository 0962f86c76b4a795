"""The tiny models that generated scenarios use: one for each architecture and kind of memory."""

from dataclasses import dataclass, field, replace
from typing import Any

from refengine.errors import ModelError
from refengine.models.architectures import architectures
from refengine.models.recipe import Feature, Recipe

DEFAULT_ARCHITECTURE = "llama"  # of a scenario that names none


def recipe_of(architecture: str) -> Recipe:
    if architecture not in (known := architectures()):
        raise ModelError(f"no tiny {architecture!r}; there are {', '.join(known)}")
    return known[architecture].tiny


@dataclass(frozen=True)
class Variant:
    architecture: str
    metadata: dict[str, Any] = field(default_factory=dict)  # on top of its recipe's

    @property
    def start(self) -> int:
        return recipe_of(self.architecture).start

    def with_metadata(self, more: dict[str, Any]) -> "Variant":
        return replace(self, metadata=self.metadata | more)

    def for_a_rounded_cache(self) -> "Variant":
        return self.with_metadata(dict(recipe_of(self.architecture).for_a_rounded_cache))

    def recipe(self) -> dict[str, Any]:
        """As the "model" of a scenario."""
        return {"architecture": self.architecture, "metadata": self.metadata}

    def with_feature(self, feature: Feature) -> dict[str, Any]:
        """As `recipe`, for a model that has the feature."""
        fields = self.with_metadata(dict(feature.metadata)).recipe()
        return fields | {"optional_tensors": list(feature.tensors)}


def _variants() -> dict[str, Variant]:
    # The default comes first, because the fuzzer shrinks a finding towards the first.
    variants = {DEFAULT_ARCHITECTURE: Variant(DEFAULT_ARCHITECTURE)}
    for name, architecture in architectures().items():
        variants[name] = Variant(name)
        for kind, metadata in architecture.tiny.variants.items():
            variants[f"{name}+{kind}"] = Variant(name, dict(metadata))
    return variants


VARIANTS = _variants()
