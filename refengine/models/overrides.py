"""Settings that a user gives in place of those in a model's file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from refengine.errors import InvalidArgument
from refengine.weights.gguf_file import GgufFile

ROPE_SCALINGS = "none", "linear", "yarn"

Value = bool | int | float | str


def _number(kind: type, low: float, high: float) -> Any:
    return field(default=None, metadata={"range": (kind, low, high)})


@dataclass
class RopeOverrides:
    """The fields of `llama_context_params` for RoPE. None leaves the file's own setting.

    As in llama.h, so does a negative number for YaRN's factors and betas, and 0 for the others.
    """

    rope_scaling_type: str | None = None
    rope_freq_base: float | None = _number(float, 1.001, 1e30)
    rope_freq_scale: float | None = _number(float, 1e-6, 1e6)
    yarn_ext_factor: float | None = _number(float, 0, 1e6)
    yarn_attn_factor: float | None = _number(float, 0, 1e6)
    yarn_beta_fast: float | None = _number(float, 1e-6, 1e6)
    yarn_beta_slow: float | None = _number(float, 1e-6, 1e6)
    yarn_orig_ctx: int | None = _number(int, 1, 1e9)

    def __post_init__(self) -> None:
        if (scaling := self.rope_scaling_type) not in (None, *ROPE_SCALINGS):
            known = ", ".join(ROPE_SCALINGS)
            raise InvalidArgument(f"rope_scaling_type must be one of {known}, not {scaling!r}")
        for each in fields(self)[1:]:
            value = _checked(each.name, getattr(self, each.name), *each.metadata["range"])
            setattr(self, each.name, value)


def _checked(name: str, value: float | None, kind: type, low: float, high: float) -> Any:
    if value is None or (isinstance(value, Real) and _is_unset(name, value)):
        return None
    if not isinstance(value, Integral if kind is int else Real) or not low <= value <= high:
        what = "a whole number" if kind is int else "a number"
        raise InvalidArgument(f"{name} must be {what} from {low:g} to {high:g}, not {value!r}")
    return kind(value)


def _is_unset(name: str, value: float) -> bool:
    return value == 0 if name.startswith(("rope", "yarn_orig")) else value < 0


def override_metadata(file: GgufFile, overrides: Mapping[str, Value]) -> None:
    """Upstream ignores an override of the wrong type, and one of a key that it reads directly."""
    if not isinstance(overrides, Mapping):
        raise InvalidArgument(f"kv_overrides must be a dict, not {overrides!r}")
    with file.blamed():
        architecture = file.get("general.architecture", str)
    prefixes = f"{architecture}.", "tokenizer.ggml.", "refengine.embedding."
    for key, value in overrides.items():
        if not isinstance(key, str) or not key.startswith(prefixes):
            allowed = " or ".join(prefixes)
            raise InvalidArgument(f"cannot override {key!r}: only keys that start with {allowed}")
        if type(value) not in (bool, int, float, str):
            raise InvalidArgument(f"{key} needs a bool, int, float or str, not {value!r}")
        if (own := type(file.metadata.get(key, value))) is not type(value):
            raise InvalidArgument(f"{key} is of type {own.__name__}, so it cannot be {value!r}")
        file.metadata[key] = value
