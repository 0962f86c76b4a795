"""transformers as a witness: its random checkpoints, put through upstream's converter."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support import through_upstreams_converter as converter

from refengine import Context, Model
from refengine.oracle.compare.verdicts import nmse

pytestmark = pytest.mark.witness


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("set LLAMA_CPP_SOURCE to llama.cpp's source, as `make witness` does")
    folder = tmp_path_factory.mktemp("converted")
    subprocess.run([sys.executable, "-P", converter.__file__, source, folder], check=True)
    return folder


@pytest.mark.parametrize("name", converter.CASES)
def test_we_give_transformers_logits(converted, name):
    problem = converted / f"{name}.txt"
    assert not problem.exists(), problem.read_text()
    ctx = Context(Model.load(converted / f"{name}.gguf"), type_k="f32", type_v="f32")
    parts = converter.TOKENS[:25], converter.TOKENS[25:]
    logits = np.concatenate([ctx.decode(part, logits="all") for part in parts])
    assert nmse(logits, np.load(converted / f"{name}.npy")) <= 1e-5
