"""Random scenarios, as Hypothesis strategies. The first of each choice is the simplest."""

from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st

from refengine.models.architectures import architectures
from refengine.oracle.formats.scenario import Scenario
from refengine.oracle.tiny.model import TinyModel
from refengine.oracle.tiny.variants import VARIANTS

OPERATIONS = "decode seq_rm seq_add seq_cp seq_keep seq_div save load clear can_shift".split()
_ODDS = {"decode": 7, "seq_rm": 2, "seq_add": 2, "seq_cp": 2, "save": 2, "load": 2}

_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}


@st.composite
def scenarios(
    draw: st.DrawFn,
    kinds: Sequence[str] = tuple(VARIANTS),
    operations: Sequence[str] = tuple(OPERATIONS),
    cache_types: Sequence[str] = ("f32",),
) -> Scenario:
    kind, type = draw(st.sampled_from(kinds)), draw(st.sampled_from(cache_types))
    model = VARIANTS[kind] if type == "f32" else VARIANTS[kind].for_a_rounded_cache()
    if draw(st.integers(0, 5)) == 5 and TinyModel(**model.recipe()).has_attention():
        model = model.with_metadata(_YARN)
    n_seq, unified = draw(st.integers(1, 3)), draw(st.booleans())
    context: dict[str, Any] = {
        "n_ctx": draw(st.sampled_from([256, 768])) * (1 if unified else n_seq),
        "n_ubatch": draw(st.sampled_from([512, 64, 7, 2])),
        "n_seq_max": n_seq,
        "kv_unified": unified,
        "swa_full": not draw(st.booleans()),
        "type_k": type,
        "type_v": type,
        "flash_attn": type != "f32",
    }
    if not TinyModel(**model.recipe()).can_move_positions():
        operations = [op for op in operations if op not in ("seq_add", "seq_div")]
    weighted = [op for op in operations for _ in range(_ODDS.get(op, 1))]
    compressed = any(shape.compressed for shape in TinyModel(**model.recipe()).layout().values())
    shares = unified and not compressed  # there, each sequence has a stream regardless
    step = st.sampled_from(weighted).flatmap(lambda op: _step(op, n_seq, shares, model.start))
    n_steps = draw(st.sampled_from([0, 6, 20]))  # lists left to themselves are short
    steps = _playable(draw(st.lists(step, min_size=n_steps, max_size=40)), context["n_ctx"])
    can_roll_back = architectures()[model.architecture].rolls_back and "seq_rm" in operations
    if can_roll_back and context["n_ubatch"] > 2 and draw(st.booleans()):
        context["n_rs_seq"] = draw(st.integers(1, 5))
        rollbacks = _rollback(n_seq, context["n_rs_seq"], model.start)
        # Upstream's snapshots go stale in many ways (docs/cache.md), so tails are cut only here.
        steps = [
            each
            for step in steps
            for each in (draw(rollbacks) if step["op"] == "seq_rm" else [step])
        ]
    if shares and "attention.compress_ratios" in TinyModel(**model.recipe()).all_metadata():
        steps = [each for step in steps for each in _sharing_whole_blocks(step)]
    if compressed:  # we refuse two tokens at one position, which only a later run could ask for
        for run in (run for step in steps for run in step.get("batch", [])[1:]):
            run.pop("pos", None)
    # Most faults show only in a later decode.
    last = {"op": "decode", "batch": [{"seq": seq, "count": 1} for seq in range(n_seq)]}
    fields = {"model": model.recipe(), "context": context, "steps": [*steps, last]}
    return Scenario.model_validate({"format": "refengine-scenario", "version": 1} | fields)


def _step(op: str, n_seq: int, unified: bool, start: int) -> st.SearchStrategy[dict[str, Any]]:
    seq = st.integers(0, n_seq - 1)
    position = st.just(-1) | st.integers(start, start + 12) | st.integers(start, start + 300)
    span: dict[str, Any] = {"p0": position, "p1": position}
    state: dict[str, Any] = {
        "seq": seq | st.none(),
        "partial": st.sampled_from([False] * 3 + [True]),
    }
    fields: dict[str, dict[str, Any]] = {
        "decode": {"batch": st.lists(_run(n_seq, start), min_size=1, max_size=3)},
        "seq_rm": {"seq": seq | st.just(-1), **span},
        "seq_add": {"seq": seq, **span, "delta": st.integers(-12, 12)},
        "seq_cp": {"seq_src": seq, "seq_dst": seq, **(span if unified else {})},
        "seq_keep": {"seq": seq},
        "seq_div": {"seq": seq, **span, "d": st.integers(1, 4)},
        "save": state,
        "load": {"seq": seq, "cut": st.sampled_from([0] * 7 + [1])},
        "clear": {"data": st.booleans()},
        "can_shift": {},
    }
    return st.fixed_dictionaries({"op": st.just(op), **fields[op]})


@st.composite
def _run(draw: st.DrawFn, n_seq: int, start: int) -> dict[str, Any]:
    luck = draw(st.integers(0, 19))
    most = 340 if luck >= 18 else 40 if luck >= 14 else 6
    run = {"seq": draw(st.integers(0, n_seq - 1)), "count": draw(st.integers(most // 4, most))}
    if luck == 13 or (start and luck < 6):  # a gap, unless the sequence is empty
        run["pos"] = start + draw(st.integers(0, 12))
    return run


@st.composite
def _rollback(draw: st.DrawFn, n_seq: int, n_rs_seq: int, start: int) -> list[dict[str, Any]]:
    """Sequences start afresh and decode a draft. Each tries to cut tails off, and all go on."""
    seqs = draw(st.permutations(range(n_seq)))[: draw(st.integers(1, n_seq))]
    n_prompt, n_draft = draw(st.integers(1, 20)), draw(st.integers(1, n_rs_seq + 2))

    def decode(count: int, **more: int) -> dict[str, Any]:
        return {"op": "decode", "batch": [{"seq": seq, "count": count, **more} for seq in seqs]}

    cut = st.tuples(
        st.sampled_from(seqs), st.integers(start + n_prompt, start + n_prompt + n_draft)
    )
    return [
        *({"op": "seq_rm", "seq": seq} for seq in seqs),
        decode(n_prompt, pos=start),
        decode(n_draft),
        *({"op": "seq_rm", "seq": s, "p0": p0} for s, p0 in draw(st.lists(cut, max_size=4))),
        decode(1),
    ]


def _sharing_whole_blocks(step: dict[str, Any]) -> list[dict[str, Any]]:
    """Upstream goes wrong if sequences share cells but group them differently (docs/cache.md)."""
    if step["op"] == "seq_cp":
        return [{"op": "seq_rm", "seq": step["seq_dst"]}, step | {"p0": -1, "p1": -1}]
    return [step | {"p1": -1} if step["op"] == "seq_rm" else step]


def _playable(steps: list[dict[str, Any]], n_ctx: int) -> list[dict[str, Any]]:
    """A load takes the form of the latest save. Upstream aborts on a batch beyond n_ctx."""
    playable, save = [], None
    for step in steps:
        if sum(run["count"] for run in step.get("batch", ())) > n_ctx:
            step = step | {
                "batch": [run | {"count": min(run["count"], n_ctx)} for run in step["batch"][:1]]
            }
        save = step if step["op"] == "save" else save
        if step["op"] != "load":
            playable.append(step)
        elif save:
            seq = None if save["seq"] is None else step["seq"]
            playable.append(step | {"seq": seq, "partial": save["partial"]})
    return playable
