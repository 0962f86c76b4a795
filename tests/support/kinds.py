"""One tiny model for each kind of memory, for tests in which the rest of a model has no part."""

from refengine.oracle.tiny.variants import VARIANTS


def _kind(model):
    layout = model.layout()
    n_stored = sum(len(shape.layers) for shape in layout.values())
    n_read = sum(len(shape.readers) for shape in layout.values())
    return (
        tuple((name, shape.window.kind) for name, shape in layout.items()),
        model.can_move_positions(),
        n_read > n_stored,  # a layer reads another's keys
    )


def _first_of_each():
    kinds = {}
    for name, variant in VARIANTS.items():
        kinds.setdefault(_kind(variant), name)
    return list(kinds.values())


KINDS_OF_MEMORY = _first_of_each()
