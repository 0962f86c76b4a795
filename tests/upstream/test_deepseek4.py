"""What deepseek4's goldens cannot hold: files that no recipe writes, and shared tokens."""

from functools import partial

import numpy as np
import pytest

from refengine import Model
from refengine.kernels.formats import Tensor
from refengine.oracle.compare.bounds import BOUNDS
from refengine.oracle.compare.verdicts import nmse
from refengine.oracle.engines.ours import OurEngine
from refengine.oracle.engines.play import play
from refengine.oracle.formats.scenario import Scenario
from refengine.oracle.matrix.scripts import decode, run
from refengine.oracle.tiny.model import TinyModel
from refengine.weights.gguf_writer import PlannedTensor, write_gguf

pytestmark = pytest.mark.upstream


def assert_we_agree(model, pinned, *steps):
    fields = {
        "format": "refengine-scenario",
        "version": 1,
        "context": {"n_ctx": 1536, "n_seq_max": 3},
    }
    scenario = Scenario.model_validate(fields | {"steps": steps})
    ours, theirs = (play(scenario, engine, model) for engine in (OurEngine(), pinned))
    for (_, found), (_, expected) in zip(ours, theirs, strict=True):
        assert (found.returns, found.cells) == (0, expected.cells)
        assert nmse(np.array(found.logits), np.array(expected.logits)) < BOUNDS["f32"]


def test_a_token_of_several_sequences(pinned):
    model, shared = TinyModel(architecture="deepseek4").load()[0], run([0, 2], 130)
    following = decode(run(2, 130), run(0, 3), run(1, 1))
    assert_we_agree(model, pinned, decode(shared, run(1, 5)), following)


def test_a_block_for_multi_token_prediction_is_not_run(pinned, tmp_path):
    four = {"block_count": 4, "attention.compress_ratios": [0, 4, 128, 0], "hash_layer_count": 0}
    file = TinyModel(architecture="deepseek4", metadata=four).load()[0].file
    weights = {name: file.floats(name, *file.shape(name) or (1,)) for name in file.tensor_names()}
    for part, shape in ("eh_proj", (64, 128)), ("enorm", 64), ("hnorm", 64):
        weights[f"blk.3.nextn.{part}.weight"] = np.ones(shape, np.float32)
    tensors = [
        PlannedTensor(name, values.shape, Tensor.of(values).format, partial(np.asarray, values))
        for name, values in weights.items()
    ]
    keys = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in file.metadata.items()}
    write_gguf(tmp_path / "nextn.gguf", keys | {"deepseek4.nextn_predict_layers": 1}, tensors)
    model = Model.load(tmp_path / "nextn.gguf")
    assert len(model.network.blocks) == 3
    assert_we_agree(model, pinned, decode(run(0, 20)), decode(run(0, 1)))
