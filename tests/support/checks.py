import numpy as np

from refengine.memory.recurrent_cache import RecurrentCache


def assert_same_bits(a, b):
    assert a.shape == b.shape
    np.testing.assert_array_equal(a.view(np.uint32), b.view(np.uint32))


def snapshot(ctx):
    """All that a context holds: bookkeeping, deferred work and the bytes of every cell."""
    state = []
    for leaf in ctx.memory._leaves.values():
        if isinstance(leaf, RecurrentCache):
            arrays = [array for layer in leaf.layers.values() for array in layer]
            state += [leaf.states.head, list(leaf.states.cells)]
        else:
            arrays = [tensor.data for layer in leaf.layers.values() for tensor in layer.tensors]
            state += [list(leaf.pending_copies), [(s.head, s.has_shift) for s in leaf.streams]]
        state += [array.tobytes() for array in arrays]
    return ctx.memory.cells(), state
