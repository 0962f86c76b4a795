"""Which of upstream's known defects to expect, and which of them an engine shows."""

from collections.abc import Callable, Sequence
from itertools import combinations

from refengine.models.model import Model
from refengine.oracle.formats.scenario import Scenario
from refengine.quirks.names import STATE_COPY_TOO_LONG, WINDOW_IGNORED


def of_model(model: Model) -> list[str]:
    """Those that any long prompt runs into, so that they are looked for unasked."""
    shapes = model.network.layout.values()
    return [WINDOW_IGNORED] if any(getattr(shape, "mask_window", None) for shape in shapes) else []


def of_recording(scenario: Scenario, model: Model) -> tuple[str, ...]:
    """Those that upstream's answers have, whether or not the scenario's author knew of them."""
    unnamed = of_model(model)
    if any(shape.recurrent for shape in model.network.layout.values()):
        if any(step.op == "seq_cp" and step.p1 >= 0 for step in scenario.steps):
            unnamed.append(STATE_COPY_TOO_LONG)
    return tuple(dict.fromkeys(scenario.quirks + (unnamed if scenario.recorded else [])))


def closest(
    names: Sequence[str], distance: Callable[[tuple[str, ...]], tuple[float, ...]]
) -> tuple[str, ...]:
    """The fewest of these defects that bring our engine closest to another.

    distance: with some of them turned on. It is empty if the two then agree.
    """
    distances = {}
    for some in (some for n in range(len(names) + 1) for some in combinations(names, n)):
        distances[some] = distance(some)
        if not distances[some]:
            break
    return min(distances, key=distances.__getitem__)
