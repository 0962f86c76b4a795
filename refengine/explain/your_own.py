"""Stories of a user's own scenario, or model and prompt."""

import numpy as np

from refengine.drawing.panels import Story
from refengine.errors import InvalidArgument
from refengine.models.model import Model
from refengine.oracle.compare.scenario_verdicts import bound_for
from refengine.oracle.compare.verdicts import Comparison
from refengine.oracle.engines.play import play
from refengine.oracle.formats.scenario import MAX_TRACED, Options, Scenario
from refengine.oracle.search.diff import Divergence
from refengine.quirks.names import QUIRKS

from .tour import Tour

MAX_STEPS = 1000


def of_scenario(name: str, scenario: Scenario, divergence: Divergence | None = None) -> Story:
    """Our run of it. The steps at which its recorded answers, or an engine's, part are marked."""
    if len(scenario.steps) > MAX_STEPS:
        raise InvalidArgument(
            f"{name} has {len(scenario.steps)} steps; at most {MAX_STEPS} are drawn"
        )
    model, _ = scenario.model.load()
    tour = Tour(model, scenario.context, model._spell)
    comparison = Comparison(bound_for(scenario, model), "swa" in model._network.layout)
    for index, (request, reply) in enumerate(play(scenario, tour.engine, model)):
        tour.record(request, reply)
        frame = tour.frames[-1]
        frame.title = f"step {index}: {frame.title}"
        if expected := scenario.steps[index].expect:
            comparison.add(index, request, reply, expected, tour.engine.tokens_in_order())
        if comparison.step == index:
            frame.caption = (
                f"Ours differs from the record at {comparison.behaviour or comparison.layout}."
            )
        if divergence and divergence.step == index:
            details = filter(None, (divergence.tensor, divergence.symptom))
            frame.caption += f" The engine diverges here: {'; '.join(details)}."

    about = [scenario.about, f"This is refengine's run, on a tiny {model.architecture} model."]
    about += [f"Upstream has the defect {quirk}: {QUIRKS[quirk]}." for quirk in scenario.quirks]
    if divergence:
        where = "nowhere" if divergence.step is None else f"at step {divergence.step}"
        about.append(f"The engine under test diverges {where}.")
    return Story(name, " ".join(filter(None, about)), tour.frames)


def of_prompt(model: Model, prompt: str) -> Story:
    tokens = model.tokenizer.encode(prompt, parse_special=True)
    if not 0 < len(tokens) <= MAX_TRACED:
        raise InvalidArgument(f"the prompt has {len(tokens)} tokens, and needs 1 to {MAX_TRACED}")
    options = Options(n_ctx=2 * MAX_TRACED, type_k="f16", type_v="f16", flash_attn=True)
    tour = Tour(model, options, model._spell, fold_above=2 * MAX_TRACED)

    def go_on(ids: list[int], caption: str) -> list[int]:
        likeliest = int(np.argmax(tour.decode({0: ids}, caption).logits or ()))
        tour.frames[-1].facts.append(f"The likeliest next token is {model._spell(likeliest)!r}.")
        return [likeliest]

    following = go_on(tokens, "The prompt is decoded in one batch.")
    following = go_on(following, "The likeliest token is fed back. Only it is computed.")
    n = (len(tokens) + 1) // 2
    if len(tokens) > 1:
        tour.call(
            "seq_rm",
            "A context shift drops the older half, but for the first token,",
            seq=0,
            p0=1,
            p1=1 + n,
        )
        tour.call("seq_add", "and closes the gap.", seq=0, p0=1 + n, delta=-n)
        go_on(following, "Generation goes on, without what was dropped.")
    about = f"A real run of this {model.architecture} model on your prompt."
    return Story(model.path.name, about, tour.frames)
