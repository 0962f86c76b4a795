"""What an engine says of its own arithmetic. The bounds on its floats follow from it."""

from typing import Literal

from refengine.oracle.documents import Strict


class Arithmetic(Strict):
    """What is left out may be any of the choices."""

    # Whether activations are rounded to suit quantized weights, as ggml's CPU kernels round them.
    activations: Literal["exact", "rounded"] | None = None
    # The narrowest float type in which it multiplies and adds.
    sums: Literal["f32", "f16", "bf16"] | None = None

    def overridden_by(self, other: "Arithmetic") -> "Arithmetic":
        return self.model_copy(update=other.model_dump(exclude_none=True))

    def flags(self) -> str:
        return " ".join(f"--{name} {value}" for name, value in self if value)


UPSTREAM = Arithmetic(activations="rounded", sums="f32")  # on a CPU; ours is the same
