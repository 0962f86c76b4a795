"""Chapter 1: what a cell holds."""

from refengine.drawing.panels import Equation, Equations
from refengine.kernels.formats import FORMATS
from refengine.models.recipe import WIDE_HEADS

from ..topic import topic
from ..tour import TinyTour
from .parts import cache_type


@topic("Cells", "What the KV cache keeps for each token, and how much.", type=cache_type("f16"))
def cells(type: str) -> TinyTour:
    tour = TinyTour("llama", WIDE_HEADS, type_k=type, type_v=type, flash_attn=True)
    tour.say(
        "the cat saw the dog",
        "Each token gets a cell, which holds its keys and values for every layer. A word that "
        "comes twice takes two cells. A token attends to itself and to every earlier position.",
    )
    tour.cite("memory.attention.cells:Cells.place", "kernels.spec.attention:attention")
    tour.say(
        "run",
        "Only the new token passes through the model. It reads the other five from the cache.",
    )
    tour.cite("memory.attention.storage:LayerStorage.store")
    tour.call("seq_rm", "Removing tokens only marks their cells as free.", seq=0, p0=3)
    tour.say("a bird", "The sequence goes on from its last position, in the cells that were freed.")
    tour.cite("memory.attention.cells:Cells.find_slots")

    format, (_, n_heads, dim) = FORMATS[type], tour.ctx.memory.keys().shape
    n_layers, total = tour.model.metadata["llama.block_count"], tour.ctx.memory.nbytes()["base"]
    row, per_cell = format.row_bytes(dim), total // tour.ctx.n_ctx
    size, n_bytes = format.block_size, format.block_bytes
    stored = f"{n_bytes} bytes for each {f'block of {size}' if size > 1 else 'number'}"
    units = f"{dim} / {size}" if size > 1 else dim
    sizes = [
        Equation(f"One head's key: {dim} numbers, {stored}", f"{units} * {n_bytes}", f"{row}"),
        Equation(
            f"A cell: {n_layers} layers, {n_heads} KV heads, a key and a value",
            f"{n_layers} * {n_heads} * 2 * {row}",
            f"{per_cell}",
        ),
        Equation(
            f"The cache: {tour.ctx.n_ctx} cells", f"{tour.ctx.n_ctx} * {per_cell}", f"{total}"
        ),
    ]
    caption = "All cells are set aside at the start, so the size does not depend on the text."
    tour.note("The size of the cache", caption, Equations(f"Bytes, in {type}", sizes))
    tour.cite("memory.attention.shape:AttentionShape.n_bytes")
    return tour
