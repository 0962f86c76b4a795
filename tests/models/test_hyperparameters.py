import math

import pytest

from refengine import Model, ModelError
from refengine.weights.gguf_file import GgufFile


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("attention.layer_norm_rms_epsilon", -1e-5, "is -1e-05, and cannot be negative"),
        ("attention.layer_norm_rms_epsilon", math.nan, "is nan"),
        ("rope.scaling.attn_factor", math.inf, "is inf"),
    ],
)
def test_a_number_that_would_give_nan_is_refused(model, key, value, message):
    file = GgufFile(model.path)
    file.metadata[f"llama.{key}"] = value
    with pytest.raises(ModelError, match=f"llama.{key} {message}"):
        Model(file)
