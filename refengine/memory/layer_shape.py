"""What one layer of attention keeps for a token."""

from dataclasses import dataclass
from typing import Literal, get_args

from refengine.errors import InvalidArgument
from refengine.kernels.spec.rope import Rope

from .settings import Settings

Kind = Literal["heads", "latent", "indexer", "block indexer", "pooled indexer"]


@dataclass(frozen=True)
class LayerShape:
    """The kinds are:

    heads    a key and a value for each head
    latent   one row that is the key, and whose first `value_dim` values are the value (MLA)
    indexer  one small key and no value (DSA)
    block indexer  the same for MSA. Upstream gives it room for a value, which stays zero
    pooled indexer  the same for QSA. Its row has room for two keys, each of `value_dim` values
    """

    n_head_kv: int
    key_dim: int
    value_dim: int
    rope: Rope | None  # how the keys were rotated; a shift rotates them further in the same way
    kind: Kind = "heads"
    # Keys and values are divided by these before they are stored, to suit a narrow cache type.
    key_scale: float = 1.0
    value_scale: float = 1.0

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            raise InvalidArgument(f"there is no kind of attention layer called {self.kind!r}")

    @property
    def has_mrope(self) -> bool:
        return bool(self.rope and self.rope.sections)

    @property
    def stores_values(self) -> bool:
        return self.kind in ("heads", "block indexer")

    def row_bytes(self, settings: Settings) -> tuple[int, int]:
        """Of one cell's keys, and of its values."""
        keys = "type_k", settings.type_k
        values = ("type_v", settings.type_v) if self.stores_values else keys
        for (option, format), dim in (keys, self.key_dim), (values, self.value_dim):
            if dim % format.block_size:
                raise InvalidArgument(
                    f"{option} {format.name} needs heads of a multiple of {format.block_size} "
                    f"values, and this model's have {dim}"
                )
        key_bytes = settings.type_k.row_bytes(self.key_dim)
        value_bytes = settings.type_v.row_bytes(self.value_dim) if self.stores_values else 0
        return self.n_head_kv * key_bytes, self.n_head_kv * value_bytes
