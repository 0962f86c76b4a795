"""What upstream cannot run is tested against its definition here, and sizes are."""

import numpy as np
import pytest
from support.checks import assert_same_bits

from refengine import Context, InvalidArgument, InvalidBatch, cache_bytes
from refengine.kernels.api import kernel_set
from refengine.memory.attention.shape import AttentionShape
from refengine.memory.batch import Batch, Token
from refengine.memory.composite import Composite
from refengine.memory.layer_shape import LayerShape
from refengine.memory.memory import Memory
from refengine.memory.planner import Planner
from refengine.memory.recurrent.shape import RecurrentShape
from refengine.memory.window import Window
from refengine.options import Params
from refengine.oracle.tiny.model import TinyModel
from refengine.weights.gguf_writer import write_gguf

HEADS = {0: LayerShape(1, 32, 32, None)}


@pytest.mark.parametrize(
    ("kind", "sees"),
    [
        ("none", lambda p, q: q <= p),
        ("standard", lambda p, q: 0 <= p - q < 6),
        ("chunked", lambda p, q: q <= p and q // 6 == p // 6),
        ("symmetric", lambda p, q: abs(p - q) <= 3),
    ],
)
def test_each_window_sees_what_its_definition_says(kind, sees):
    shape = AttentionShape(HEADS, Window(kind, 6))
    cache = shape.allocate(Params(512).checked(512, {}), kernel_set("spec"))
    _, (place,) = cache.place([[Token(0, pos, (0,), None) for pos in range(20)]])
    for pos, (start, stop) in enumerate(place.spans):
        assert place.visible[start:stop].tolist() == [q for q in range(20) if sees(pos, q)]


def test_an_unknown_kind_is_refused():
    with pytest.raises(InvalidArgument, match="no kind of window called 'dilated'"):
        Window("dilated", 4).span(9)
    with pytest.raises(InvalidArgument, match="no kind of attention layer called 'linear'"):
        LayerShape(1, 32, 32, None, "linear")


def test_a_new_combination_of_sub_caches_needs_no_class():
    settings, kernels = Params(512).checked(512, {}), kernel_set("spec")
    layout = {k: AttentionShape(HEADS, Window(k, 4)) for k in ("none", "standard", "chunked")}
    layout["state"] = RecurrentShape([1], 2, (1, 8))
    caches = {name: shape.allocate(settings, kernels) for name, shape in layout.items()}
    composite = Composite(caches, settings)
    memory, planner = Memory(composite), Planner(composite, n_vocab=1)
    planner.carry_out(planner.plan(Batch().add([0] * 6)), lambda: None)
    memory.seq_add(0, 0, -1, 10)
    assert memory.seq_pos_max(0) == 15 and not memory.seq_rm(0, 14, -1)
    assert len(memory.cells()) == 3 * 6 + 1


def test_the_size_of_rwkvs_state(tmp_path):
    keys = {"context_length": 99, "embedding_length": 768, "block_count": 12, "wkv.head_size": 64}
    metadata = {"general.architecture": "rwkv7"} | {f"rwkv7.{k}": v for k, v in keys.items()}
    write_gguf(tmp_path / "rwkv.gguf", metadata, [])
    per_layer = 2 * 768 + 12 * 64 * 64  # two shifted tokens, and a matrix for each head
    assert cache_bytes(tmp_path / "rwkv.gguf", n_seq_max=3) == {"recurrent": 3 * 12 * per_layer * 4}


@pytest.mark.parametrize("options", [{}, {"n_ctx": 3000, "n_seq_max": 3, "swa_full": False}])
def test_sizes_from_metadata_are_those_allocated(each_architecture, options):
    model = each_architecture.load()[0]
    ctx, predicted = Context(model, **options), cache_bytes(model.path, **options)
    assert predicted == ctx.memory.nbytes()
    for name, cache in ctx.composite.caches.items():
        arrays = [array for i in cache.shape.layers for array in cache.layers[i].arrays]
        if cache.shape.recurrent:  # the spare rows are not counted
            arrays = [array[: ctx.n_seq_max] for array in arrays]
        assert predicted[name] == sum(array.nbytes for array in arrays)


def test_a_lost_window_is_named_and_a_checkpoint_restores_it():
    model, tokens = TinyModel(architecture="gemma3").load()[0], np.arange(600) % 48
    ctx = Context(model, n_ctx=1024, n_ubatch=64, swa_full=False)
    ctx.decode(tokens[:300])
    checkpoint, expected = ctx.save_state(0, partial=True), ctx.decode(tokens[300:])
    ctx.memory.seq_rm(0, 300, -1)
    with pytest.raises(InvalidBatch, match="window has lost positions 285 to 299"):
        ctx.decode([1])
    ctx.load_state(checkpoint, 0, partial=True)
    assert_same_bits(ctx.decode(tokens[300:]), expected)


def test_shifting_a_latent_row_rotates_only_its_rope_part():
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
    model = TinyModel(architecture="deepseek2", metadata=yarn).load()[0]
    moved, cold = Context(model, type_k="f32"), Context(model, type_k="f32")
    moved.decode(range(9), pos=50)
    before = moved.memory.keys()
    moved.memory.seq_add(0, 0, -1, -50)
    moved.decode([1])
    cold.decode(range(9))
    assert_same_bits(moved.memory.keys()[:9, :, :96], before[:, :, :96])
    np.testing.assert_allclose(moved.memory.keys()[:9], cold.memory.keys(), atol=1e-4)
