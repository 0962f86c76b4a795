import numpy as np


def assert_same_bits(a, b):
    assert a.shape == b.shape
    np.testing.assert_array_equal(a.view(np.uint32), b.view(np.uint32))


def snapshot(ctx):
    """All that a context holds: bookkeeping, pending work and the bytes of every cell."""
    ctx.composite.finish_writes()
    state = []
    for cache in ctx.composite.caches.values():
        if cache.shape.recurrent:
            state += [cache.states.head, list(cache.states.cells)]
        else:
            state.append([(copy.source, copy.target) for copy in cache.pending_copies])
            state.append([(cells.head, cells.has_shift) for cells in cache.streams])
        state += [array.tobytes() for layer in cache.layers.values() for array in layer.arrays]
    return ctx.memory.cells(), state
