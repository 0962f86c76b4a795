"""Where two engines first part: the step, and within a decode the layer, tensor and token."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refengine.models.model import Model
from refengine.oracle.compare.scenario_verdicts import bound_for
from refengine.oracle.compare.verdicts import Comparison, float_difference, nmse
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.engines.play import play
from refengine.oracle.formats.protocol import DecodeTokens, Engine, EngineError, Reply, from_base64
from refengine.oracle.formats.scenario import Scenario

TENSORS = {  # upstream's names, in the order of a layer's work
    "attn_norm": "the normed input",
    "Qcur": "Q after RoPE",
    "Kcur": "K after RoPE",
    "Vcur": "V",
    "kqv_out": "attention's result",
    "ffn_inp": "the feed-forward input",
    "l_out": "the layer's output",
}
_UNRELATED = 0.1  # an NMSE that would be sure to show after attention, were it a fault


@dataclass
class Divergence:
    """With no step, the engines agree."""

    step: int | None = None
    tensor: str | None = None  # the first that differs
    symptom: str | None = None  # what a check would have reported
    layout: str | None = None
    n_tensors: int = 0  # compared
    errors: list[tuple[int, str, float]] = field(default_factory=list)  # of the last decode


def first_divergence(
    scenario: Scenario, engine: Engine, model: Model, quirks: Iterable[str] = ()
) -> Divergence:
    ours, found = OurEngine(quirks=quirks, n_threads=engine.n_threads), Divergence()
    comparison = Comparison(bound_for(scenario, model), "swa" in model._network.layout)
    theirs = play(scenario, engine, model, trace=True)
    for index, (_, expected) in enumerate(play(scenario, ours, model, trace=True)):
        try:
            request, reply = next(theirs)
        except EngineError as error:
            found.step, found.symptom = index, str(error)
            break
        order = ours.tokens_in_order() if isinstance(request, DecodeTokens) else []
        comparison.add(index, request, reply, expected, order)
        if order and reply.tensors:
            found.tensor = _first_tensor(request, reply, expected, order, comparison.bound, found)
        found.symptom, found.layout = comparison.behaviour, comparison.layout
        if found.tensor or found.symptom:
            found.step = index
            break
    return found


def _first_tensor(
    request: DecodeTokens,
    reply: Reply,
    expected: Reply,
    order: Sequence[Any],
    bound: float,
    found: Divergence,
) -> str | None:
    # Every token has logits here, so a token's output row is its place in the batch.
    in_batch_order = np.argsort([token.output for token in order])
    their_order: Any = None
    theirs = {(tensor.layer, tensor.name): tensor.data for tensor in reply.tensors or ()}
    differences: list[tuple[int, str, str]] = []  # layer, tensor and what is wrong
    found.errors = []
    for tensor in expected.tensors or ():
        if (tensor.layer, tensor.name) not in theirs:
            continue
        place = f"layer {tensor.layer}, {TENSORS[tensor.name]} ({tensor.name})"
        wanted, data = from_base64(tensor.data), from_base64(theirs[tensor.layer, tensor.name])
        if len(data) != len(wanted):
            sizes = f"{len(data)} bytes, expected {len(wanted)}"
            differences.append((tensor.layer, tensor.name, f"{place} has {sizes}"))
            continue
        wanted, rows = (each.view("<f4").reshape(len(order), -1) for each in (wanted, data))
        wanted = wanted[in_batch_order]
        if their_order is None:  # it took the tokens as they came, or split the batch as we do
            as_given = not nmse(rows[in_batch_order], wanted) < nmse(rows, wanted)
            their_order = slice(None) if as_given else in_batch_order
        rows = rows[their_order]
        found.n_tensors += 1
        found.errors.append((tensor.layer, tensor.name, nmse(rows, wanted)))
        if not found.errors[-1][2] <= bound:
            for token, row, its_wanted in zip(request.tokens, rows, wanted, strict=True):
                if difference := float_difference(row, its_wanted, bound):
                    place += f", sequence {token.seqs[0]}, position {token.pos}"
                    differences.append((tensor.layer, tensor.name, f"{place}: {difference}"))
                    break
    # An engine may order a head's values as it likes, so long as Q and K do so alike.
    later = "kqv_out", "ffn_inp", "l_out"
    sound = {layer for layer, name, error in found.errors if name in later and error <= bound}
    rearranged = {
        (layer, name)
        for layer, name, error in found.errors
        if name in ("Qcur", "Kcur") and layer in sound and error > _UNRELATED
    }
    return next(
        (text for layer, name, text in differences if (layer, name) not in rearranged), None
    )
