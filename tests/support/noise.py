"""Print how far an engine's floats are from the goldens, for docs/oracle/bounds.md.

noise.py --engine COMMAND, or noise.py --lib BUILD. It takes every third scenario, those of each
type of weights and cache, and every kernel case. Scenarios with a defect are left out. A third
argument keeps to the goldens with that in their name, and takes them all.
"""

import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from refengine.oracle.compare import bounds, suite
from refengine.oracle.compare.verdicts import logit_errors, nmse
from refengine.oracle.engines.play import compute, play
from refengine.oracle.engines.targets import Target
from refengine.oracle.formats.protocol import EngineError, Unsupported, from_base64
from refengine.oracle.formats.scenario import Scenario

errors = defaultdict(list)
flag, value, *keyword = sys.argv[1:]
with (Target(lib=Path(value)) if flag == "--lib" else Target(engine=value)).running() as engine:
    for i, check in enumerate(suite.collect([], *keyword)):
        golden, is_sampled = check.golden, keyword or i % 3 == 0 or "weights" in check.name
        with suppress(Unsupported, EngineError):
            if not isinstance(golden, Scenario):
                if bounds.kernel_bound(golden):
                    found, wanted = compute(golden, engine), from_base64(golden.expect)
                    type = getattr(golden, "type", "f32").replace("f8_e4m3", "f32")
                    row = type if type in bounds.KERNEL_BOUNDS else "quantized"
                    errors["kernels", row].append(nmse(found.view("f4"), wanted.view("f4")))
            elif (is_sampled or check.name.startswith("types/")) and not golden.quirks:
                model = golden.model.load()[0]
                row = max(bounds.types_in_play(model, golden.context), key=[*bounds.BOUNDS].index)
                for (_, reply), step in zip(play(golden, engine, model), golden.steps, strict=True):
                    errors["logits", row] += logit_errors(reply, step.expect)

for (kind, row), found in sorted(errors.items()):
    median, high, most = np.quantile(found, [0.5, 0.9, 1])
    print(f"{kind}, {row}: {len(found)}, median {median:.0e}, 90% {high:.0e}, most {most:.0e}")
