"""Topics on the plain cache."""

from refengine.context import Context
from refengine.drawing.panels import Frame, Story, Table
from refengine.oracle.compare.verdicts import nmse

from .tour import TinyTour


def context_shift() -> Story:
    tour = TinyTour("llama")
    tour.say(
        "Once upon a time there was a small grey cat who slept",
        "Each token gets a cell, which holds its keys and values for every layer. A token attends "
        "to itself and to every earlier position. Suppose that these 12 cells were all we had.",
    )
    tour.call(
        "seq_rm",
        "To make room, keep the first four tokens and drop the older half of the rest. Their cells "
        "are marked free, and nothing is erased. The positions now have a gap.",
        seq=0,
        p0=4,
        p1=8,
    )
    tour.call(
        "seq_add",
        "Adding -4 to the later positions closes the gap. No token changes its cell. The keys "
        "still carry their old positions, so each cell notes the shift that it is owed. The head, "
        "where the search for room starts, goes back to cell 0.",
        seq=0,
        p0=8,
        delta=-4,
    )
    tour.say(
        "all day",
        "The next decode first rotates those keys by their shift. The new tokens land in the first "
        "free cells from the head: before older tokens in the cache, and after them by position. "
        "Attention goes by position.",
    )

    cells = sorted(tour.ctx.memory.cells(), key=lambda cell: cell.pos)
    fresh = Context(tour.model, type_k="f32", type_v="f32", n_threads=1)
    fresh.decode([cell.token or 0 for cell in cells])
    rows = [
        (str(layer), f"{nmse(tour.ctx.memory.keys(layer), fresh.memory.keys(layer)):.0e}")
        for layer in range(2)
    ]
    caption = (
        "Decode the ten tokens that are left in a fresh context, and compare the keys. Layer 0's "
        "depend only on token and position, so they agree but for rounding. Later layers' were "
        "computed while the dropped tokens were in sight, and still carry their influence."
    )
    table = Table("Shifted keys against fresh ones", ("layer", "error (NMSE)"), rows)
    tour.frames.append(Frame("A shift is not a recomputation", caption, panels=[table]))
    return tour.story("The context shift", "How generation goes on when the cache is full.")


def sequences() -> Story:
    tour = TinyTour("llama", n_seq_max=3, kv_unified=True)
    tour.say("The sky is", "A sequence is a set of cells. This prompt belongs to sequence 0.")
    tour.call(
        "seq_cp",
        "In a unified cache a copy copies nothing: the same cells now belong to both sequences.",
        seq_src=0,
        seq_dst=1,
    )
    tour.decode(
        {0: tour.ids("blue today"), 1: tour.ids("grey again")},
        "One batch continues both. Two cells now have position 3. The mask lets each token see "
        "the shared prompt and its own branch, and never the other.",
    )
    tour.call(
        "seq_rm",
        "Sequence 0 ends. A cell is freed only when no sequence is left in it.",
        seq=0,
    )
    tour.say("Hello there friend", "A new sequence takes the free cells, adjacent or not.", seq=2)
    tour.call("seq_keep", "Keeping one sequence removes all the others.", seq=1)
    return tour.story("Sequences", "How several texts share one cache, and one prompt.")


def self_extend() -> Story:
    tour = TinyTour("llama")
    tour.say(
        "The pass key is 7 so mind it",
        "A model fails at distances that it was never trained on. Suppose that this one knows only "
        "positions 0 to 11. Self-extend keeps every token and spends fewer positions on old ones.",
    )
    tour.call(
        "seq_div",
        "Dividing by 2 makes each pair of tokens share a position. Every cell is owed a shift of "
        "its own.",
        seq=0,
        p0=0,
        p1=8,
        d=2,
    )
    tour.say(
        "The grass is green and skies are blue",
        "The keys are rotated, and eight more tokens go on from position 4. These recent ones keep "
        "a position each, so the order of nearby words stays sharp.",
    )
    tour.call(
        "seq_add",
        "Now group those too. seq_div counts from 0, so first lift them to where they would have "
        "been.",
        seq=0,
        p0=4,
        delta=4,
    )
    tour.call("seq_div", "Then divide. The two shifts add up in each cell.", seq=0, p0=8, d=2)
    tour.say("The key is", "Nineteen tokens lie within positions 0 to 10, and all are in sight.")
    return tour.story("Self-extend", "How a model reads more tokens than it has positions for.")
