"""What ports get wrong, planted in our engine. Run this file to see how far each moves the logits
of the goldens in basic/."""

from collections import defaultdict
from dataclasses import replace
from pkgutil import resolve_name

import numpy as np
import pytest

from refengine import Context, Model
from refengine.kernels.spec.kernel_set import Kernels
from refengine.models.hyperparameters import Hyperparameters
from refengine.models.ops import Ops, UbatchOps
from refengine.oracle.compare import suite
from refengine.oracle.compare.verdicts import nmse
from refengine.oracle.formats import goldens
from refengine.weights.gguf_file import GgufFile


def wrapping(right, wrong):
    """`right` is a method. `wrong` gets it, and then the arguments."""
    owner = resolve_name(f"{right.__module__}:{right.__qualname__.rpartition('.')[0]}")
    return owner, right.__name__, lambda *arguments, **more: wrong(right, *arguments, **more)


def rope(changed):
    return wrapping(UbatchOps.rope, lambda right, ops, x, r: right(ops, x, changed(r, x)))


def window(changed):
    def wrong(right, file, key, *rest):
        value = right(file, key, *rest)
        return changed(value) if key.endswith(".sliding_window") and value else value

    return wrapping(GgufFile.get, wrong)


def norm(changed):
    return wrapping(Ops.rms_norm, lambda right, ops, x, w, eps: right(ops, x, *changed(w, eps)))


def routing(changed):
    return wrapping(Kernels.route, lambda right, k, x, *rest: right(k, x, *changed(*rest)))


def _whole_head(r, x):
    plain = not (r.freq_factors or r.offset or r.sections)
    return replace(r, n_rot=x.shape[-1]) if plain else r


def _one_base(right, hp, key, *rest):
    return right(hp, key.replace("freq_base_swa", "freq_base"), *rest)


MISTAKES = {
    "base of 10000": rope(lambda r, x: replace(r, freq_base=10000.0)),
    "other pairing": rope(lambda r, x: replace(r, neox=not r.neox)),
    "whole head rotated": rope(_whole_head),
    "no scaling": rope(lambda r, x: replace(r, freq_scale=1.0)),
    "YaRN as linear": rope(lambda r, x: replace(r, yarn_context=0, attn_factor=r.gain)),
    "no attention factor": rope(lambda r, x: replace(r, attn_factor=r.attn_factor / r.gain)),
    "no frequency factors": rope(lambda r, x: replace(r, freq_factors=(), long_factors=())),
    "short factors only": rope(lambda r, x: replace(r, long_factors=())),
    "one base for all layers": wrapping(Hyperparameters.get, _one_base),
    "no window": window(lambda size: 4096),
    "window one too wide": window(lambda size: size + 1),
    "no norm weights": norm(lambda w, eps: (np.ones_like(w), eps)),
    "1 added to norm weights": norm(lambda w, eps: (w + 1, eps)),
    "epsilon of 1e-5": norm(lambda w, eps: (w, 1e-5)),
    "experts normalized or not": routing(lambda b, r: (b, r._replace(normalize=not r.normalize))),
    "no bias on experts": routing(lambda bias, how: (0 * bias, how)),
}


def error(scenario):
    """The largest NMSE of any row of our logits. The model is read afresh, mistakes and all."""
    model = Model.load(scenario.model.load()[0].path)
    context = Context(model, **scenario.context.model_dump(), kernels="spec", n_threads=1)
    errors = []
    for index, step in enumerate(scenario.steps):
        (run,) = step.batch
        rows = context.decode(run.ids(index, 0, model.n_vocab), logits=run.logits)
        errors += map(nmse, rows, np.array(step.expect.logits))
    return max(errors)


def error_with(mistake, scenario):
    scenario.model.load()  # before the mistake, since it is cached
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*MISTAKES[mistake])
        return error(scenario)


if __name__ == "__main__":
    models = defaultdict(list)
    for check in suite.collect([goldens.BUILT_IN / "basic"]):
        if check.golden.model.type == "f32":
            models[check.name.rpartition("-")[0]].append(check.golden)
    right = {name: error(prompt) for name, (prompt, _) in models.items()}
    for mistake in MISTAKES:
        moved = sorted(
            (max(of_prompt, error_with(mistake, steps)), name)
            for name, (prompt, steps) in models.items()
            # It leaves a model alone that lacks what it gets wrong.
            if (of_prompt := error_with(mistake, prompt)) > 100 * right[name]
        )
        least = ", ".join(f"{e:.1e} {name}" for e, name in moved[:4])
        median = np.median([e for e, _ in moved])
        print(f"{mistake}: {len(moved)} models, median {median:.1e}; least {least}", flush=True)
