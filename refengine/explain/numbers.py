"""Topics on what lies inside a cell."""

from collections.abc import Iterator

import numpy as np

from refengine.drawing.panels import Bars, Box, Dial, Dials, Frame, Story, Strip, Table
from refengine.kernels import dequantize, matmul, quantize
from refengine.kernels.formats import BLOCK
from refengine.kernels.jit import Bytes, Floats
from refengine.oracle.compare.verdicts import nmse
from refengine.state.format import Reader

from .tour import TinyTour


def rope() -> Story:
    tour, seen = TinyTour("llama"), []

    def show_key() -> None:
        pairs = tour.ctx.memory.keys(layer=0)[0, 0].view(np.complex64)  # llama pairs neighbours
        seen.append(pairs)
        before = seen[max(0, len(seen) - 2)]
        angles = (np.angle(each, deg=True).tolist() for each in (before, pairs, pairs / before))
        dials = [
            Dial(f"pair {i}", old, new, f"{angle:+z.2f}°")
            for i, (old, new, angle) in enumerate(zip(*angles, strict=True))
        ]
        title = f"One head's key, of length {np.linalg.norm(pairs):.4f}, as it is read"
        tour.frames[-1].panels[1:] = [Dials(title, dials)]

    tour.say(
        "key",
        "RoPE takes a key's values in pairs, and treats each pair as an arrow in a plane. At "
        "position 0 the arrows are as the model made them.",
    )
    show_key()
    for delta, caption in (
        (1, "One position on, pair 0 has rotated by one radian, and each later pair by less."),
        (1, "Rotations add up, so a key can be moved without knowing where it stands."),
        (98, "Fast pairs go round and round (full circles are hidden). Slow ones tell how far."),
        (-100, "A negative delta rotates them back. The length never changed."),
    ):
        tour.call("seq_add", caption, seq=0, delta=delta)
        show_key()
    about = (
        "A query is rotated by its position too, so a score depends only on how far apart the "
        "two are. That is why a cached key can be shifted."
    )
    return tour.story("RoPE: a key rotates as it shifts", about)


def quantization() -> Story:
    tour = TinyTour("llama")
    tour.say("A block", "")
    weights, x = tour.ctx.memory.values(layer=0).reshape(2, 1, BLOCK)
    values, limit = weights[0], float(abs(weights).max())
    block = quantize(values, "q4_0")
    d, quants = _scale_and_quants(block, "q4_0")
    error = dequantize(block, "q4_0") - values
    nibbles = [
        Box([str(i + 2), f"{byte:02x}", f"{byte & 15}", f"{byte >> 4}"])
        for i, byte in enumerate(block[2:])
    ]
    scale = Box(["0-1", block[:2].tobytes().hex(" "), "d", ""], "changed")

    x_d, x_quants = _scale_and_quants(quantize(x[0], "q8_0", runtime=True), "q8_0")
    dot = int(quants @ x_quants)
    products = [
        ("the quants' dot product, exact", str(dot)),
        (f"times the two scales, {d:.5f} and {x_d:.5f}", f"{dot * d * x_d:.5f}"),
        ("refengine.kernels.matmul", f"{matmul(block[None], 'q4_0', x, n_threads=1)[0, 0]:.5f}"),
        ("with nothing quantized", f"{values @ x[0]:.5f}"),
    ]
    tour.frames = [
        Frame(
            f"{BLOCK} floats: {values.nbytes} bytes",
            "Weights and cached rows are quantized alike, a block at a time. These are the values "
            "that one cell holds for layer 0.",
            panels=[Bars("The values", values.tolist(), limit)],
        ),
        Frame(
            "One scale, and a small integer for each",
            f"Q4_0 has the quants -8 to 7. The value furthest from zero becomes -8, which makes "
            f"the scale d = {d:.4f}. Every value is rounded to a multiple of d.",
            panels=[
                _quants("The quants", ("value", "quant"), [f"{v:.2f}" for v in values], quants)
            ],
        ),
        Frame(
            f"The block: {len(block)} bytes",
            "First comes d as a 16-bit float. Then each byte holds two quants plus 8: value i in "
            "its low half, and value i + 16 in its high half.",
            panels=[Strip("The bytes", ("byte", "hex", "low", "high"), [scale, *nibbles])],
        ),
        Frame(
            "The error",
            "Reading gives d times the quant. That is within half of d, unless a value needed the "
            "quant 8. One large value makes d large, and so coarsens its whole block.",
            panels=[
                Bars("Read back", (values + error).tolist(), limit),
                Bars("The error, against d", error.tolist(), abs(d)),
                Table("This block in each type", ("type", "bytes", "NMSE"), list(_costs(values))),
            ],
        ),
        Frame(
            "A dot product",
            "A matmul never reads the weights back. It quantizes the other side to Q8_0, "
            "multiplies the quants as integers, and applies both scales once for the block.",
            panels=[
                _quants("Both sides' quants", ("Q4_0", "Q8_0"), quants, x_quants),
                Table("The result", ("step", "value"), products),
            ],
        ),
    ]
    return Story("Quantization", "What a block's bytes mean, and what they lose.", tour.frames)


def _scale_and_quants(block: Bytes, type: str) -> tuple[float, np.ndarray]:
    d = float(block[:2].view(np.float16)[0])
    return d, np.rint(dequantize(block, type) / d).astype(int)


def _quants(title: str, labels: tuple[str, str], *lines: list[str] | np.ndarray) -> Strip:
    boxes = [Box(list(map(str, each))) for each in zip(range(BLOCK), *lines, strict=True)]
    return Strip(title, ("i", *labels), boxes)


def _costs(values: Floats) -> Iterator[tuple[str, str, str]]:
    for type in "q4_0", "iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0", "f16":
        block = quantize(values, type)
        yield type, str(len(block)), f"{nmse(dequantize(block, type), values):.1e}"


def state() -> Story:
    tour = TinyTour(
        "llama", n_seq_max=2, kv_unified=True, type_k="f16", type_v="f16", flash_attn=True
    )
    tour.say("Save these three", "Three tokens, in a model with two layers.")
    tour.call(
        "save",
        "A state lists each cell's position and sequences, and then the rows: all layers' keys, "
        "then their values. Numbers are little-endian. These are the bytes that llama.cpp writes.",
        seq=0,
    )
    data = tour.engine.states["state"]
    reader = Reader(data)
    reader.fields = []
    reader.read(tour.model._network.layout, tour.model.architecture)
    rows = [
        (
            str(start),
            data[start : start + min(size, 8)].hex(" ", -4) + " ..." * (size > 8),
            what.removeprefix("base: "),
            ", ".join(f"{n:#x}" if n >> 31 else str(n) for n in values)
            if values
            else f"{size} bytes",
        )
        for start, size, what, values in reader.fields
    ]
    tour.frames[-1].panels = [Table(f"{len(data)} bytes", ("at", "hex", "field", "value"), rows)]
    tour.call(
        "load",
        "It loads under any sequence id, into whichever cells are free. The bytes hold neither "
        "cell numbers nor token ids, so the tokens are unknown.",
        seq=1,
    )
    tour.call("load", "With its last byte cut off, it is refused whole.", seq=0, cut=1)
    return tour.story("Saved state", "What is in the bytes of a saved sequence.")
