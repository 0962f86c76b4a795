"""Topics on the kinds of memory that keep less than every key and value."""

import numpy as np

from refengine.drawing.panels import Bars, Story, Table

from .tour import TinyTour


def sliding_window() -> Story:
    sizes = {"n_ctx": 1024, "n_ubatch": 64, "swa_full": False}
    tour = TinyTour("gemma3", {"attention.sliding_window": 4}, **sizes)
    tour.say(
        "The tide comes in and goes out again",
        "Sliding layers see only the last four positions, and the others see them all. So there "
        "are two sub-caches: a full-size base, and a small one, swa, for the sliding layers.",
    )
    tour.say(
        "and again " * 124,
        "After 256 tokens the small one is full, though its layers will read only the last three "
        "again. Nothing is freed until the room is needed.",
    )
    tour.say(
        "all night long",
        "The search for room wraps round, and takes cells that have left the window. The base "
        "sub-cache simply grows.",
    )
    tour.call(
        "seq_rm",
        "Now go back to position 4, as an edit to the prompt would. Both sub-caches agree to it.",
        seq=0,
        p0=4,
    )
    tour.say(
        "stays",
        "But position 4 needs 1 to 3 in its window, and two were overwritten. So a small window "
        "cannot be rewound far. The remedies are a checkpoint, swa_full, or decoding again.",
    )
    return tour.story("A sliding window", "How most layers get by with a small cache.")


def mla() -> Story:
    tour = TinyTour("deepseek2")
    tour.say(
        "One short row serves every head",
        "Every head's key and value are linear in one short vector, the latent. So a cell keeps "
        "only that, and a small key that RoPE rotates. There is no V.",
    )
    shape, metadata = tour.model._network.shape_of(0), tour.model.metadata
    n_head, key_dim, value_dim = (
        metadata[f"deepseek2.attention.{key}"]
        for key in ("head_count", "key_length_mla", "value_length_mla")
    )
    rank, n_rot = shape.value_dim, shape.key_dim - shape.value_dim
    rows = [
        (
            "plain",
            f"{n_head} heads of {key_dim} + {value_dim}",
            str(n_head * (key_dim + value_dim)),
        ),
        ("latent", f"{rank} + {n_rot} for RoPE", str(rank + n_rot)),
    ]
    tour.show(Table("What one layer keeps for a token", ("cache", "row", "values"), rows))

    before = tour.ctx.memory.keys(layer=0)[2, 0]
    tour.call(
        "seq_add",
        f"The latent carries no position, so a shift leaves the first {rank} values of a row "
        f"alone, and rotates the last {n_rot}.",
        seq=0,
        delta=50,
    )
    change = tour.ctx.memory.keys(layer=0)[2, 0] - before
    limit = float(max(abs(before).max(), abs(change).max()))
    tour.show(
        Bars('The row of "row" in layer 0', before.tolist(), limit),
        Bars("What the shift changes in it", change.tolist(), limit),
    )
    tour.say(
        "at once",
        "Attention reads the whole row as the key, and its latent part as the value. The matrices "
        "that would expand a latent are applied to the query and to the result instead.",
    )
    return tour.story("Latent attention (MLA)", "How one row stands for all keys and values.")


def dsa() -> Story:
    tour = TinyTour("deepseek32", {"attention.indexer.top_k": 4})
    tour.say(
        "A cheap score picks the few cells worth reading",
        "A second sub-cache keeps one small key for each token. An indexer scores every visible "
        "cell with those, and attention reads only the best four. These are layer 0's picks.",
    )
    tour.call(
        "seq_rm",
        "A pick is a cell's number, so the two sub-caches must stay in step. Both get each call.",
        seq=0,
        p0=1,
        p1=3,
    )
    tour.say(
        "each time anew",
        "Every token picks afresh, so no cell can be thrown away. Sparse attention saves reading, "
        "and not memory.",
    )
    return tour.story("Sparse attention (DSA)", "How attention reads only some of the cache.")


def recurrent() -> Story:
    tour = TinyTour("mamba", n_seq_max=2)

    def show_state(seq: int = 0) -> None:
        ssm_state = tour.ctx.memory.recurrent_state(layer=0, seq=seq)[1][:4].ravel()
        title = f"Sequence {seq}: the first {len(ssm_state)} values of layer 0's state"
        tour.show(Bars(title, ssm_state.tolist(), float(np.abs(ssm_state).max())))

    tour.say(
        "Every token stirs one pot",
        "A recurrent layer keeps no row for a token. Its one cell holds a state that sums up the "
        "whole sequence, with the last position that went into it. There is no mask.",
    )
    show_state()
    tour.call(
        "save",
        "A copy of the state is a checkpoint. It is as small after a million tokens as after five.",
        name="checkpoint",
        seq=0,
        partial=True,
    )
    tour.say("and then another", "More tokens overwrite the state. The cache does not grow.")
    show_state()
    tour.call("seq_rm", "Tokens cannot be stirred out again, so a tail cannot go.", seq=0, p0=5)
    tour.call(
        "load",
        "The way back is the checkpoint. Saved state holds no token ids, hence the question mark.",
        name="checkpoint",
        seq=0,
        partial=True,
    )
    show_state()
    tour.call("seq_cp", "Two sequences can share a state,", seq_src=0, seq_dst=1)
    tour.say("differently", "until one of them goes on, and gets a cell of its own.", seq=1)
    show_state(0)
    show_state(1)
    return tour.story("Recurrent state", "How a model remembers with no cell for each token.")
