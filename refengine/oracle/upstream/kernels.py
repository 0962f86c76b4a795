"""Computing a kernel case with upstream's ggml. None of our kernels has a hand in it."""

import ctypes
from contextlib import ExitStack
from ctypes import c_void_p
from typing import Any

import numpy as np

from refengine.kernels.formats import F16, F32, Q8_1, format_named
from refengine.kernels.jit import Bytes, Floats

from .. import kernel_cases as cases
from ..documents import Provenance
from .child import UpstreamError
from .library import InitParams, RowFunction, ggml, provenance

_I32, _NEOX, _HINT_HADAMARD = 26, 2, 1


def compute_all(document: cases.KernelCases) -> tuple[list[np.ndarray], Provenance]:
    results = []
    for case in document.cases:
        with ExitStack() as cleanup:
            results.append(_compute(case, _Graph(cleanup)))
    return results, provenance("1 thread")


def _compute(case: cases.Case, graph: "_Graph") -> np.ndarray:
    ctx = graph.ctx
    match case:
        case cases.Quantize():
            return _quantize(case.x.floats(), case.type, case.runtime)
        case cases.Dequantize():
            stored = graph.stored(case.x.floats(), case.type)
            return graph.run(ggml.ggml_cpy(ctx, stored, graph.floats(case.x.floats() * 0)))
        case cases.Copy():
            source = graph.stored(case.source.values(), case.source.type)
            kind = format_named(case.target.type).kind
            target = graph.tensor(kind, (case.target.size,), case.target.filler())
            views = graph.view(source, case.source), graph.view(target, case.target)
            graph.run(ggml.ggml_cpy(ctx, *views), read=False)
            return target.contents.array(np.uint8).copy()
        case cases.Matmul():
            place = graph.repacked if case.repacked else graph.stored
            weights = place(case.weights.floats(), case.type)
            return graph.run(ggml.ggml_mul_mat(ctx, weights, graph.floats(case.x.floats())))
        case cases.Rotate():
            positions = graph.tensor(_I32, (len(case.positions),), np.array(case.positions, "i4"))
            factors = graph.floats(np.array(case.freq_factors, "f4")) if case.freq_factors else None
            tensors = graph.floats(case.x.floats()), positions, factors
            shape = case.n_rot, _NEOX if case.neox else 0, case.yarn_context or 4096
            yarn = float(case.yarn_context > 0), case.attn_factor, 32.0, 1.0
            scaling = case.freq_base, case.freq_scale, *yarn
            return graph.run(ggml.ggml_rope_ext(ctx, *tensors, *shape, *scaling))
        case cases.Attend():
            n_tokens, n_cells = case.q.shape[0], case.k.shape[1]
            seen = np.tri(n_tokens, n_cells, n_cells - n_tokens, dtype=bool)
            mask = graph.tensor(F16, seen.shape, np.where(seen, 0, -np.inf).astype(np.float16))
            q = ggml.ggml_permute(ctx, graph.floats(case.q.floats()), 0, 2, 1, 3)
            k, v = (
                graph.stored(case.k.floats(), case.type),
                graph.stored(case.v.floats(), case.type),
            )
            return graph.run(ggml.ggml_flash_attn_ext(ctx, q, k, v, mask, case.scale, 0, 0))
        case cases.Hadamard():
            # Given this hint, ggml applies the transform and never reads the matrix.
            matrix = graph.floats(np.zeros((case.x.shape[-1],) * 2, np.float32))
            product = ggml.ggml_mul_mat(ctx, matrix, graph.floats(case.x.floats()))
            ggml.ggml_mul_mat_set_hint(product, _HINT_HADAMARD)
            return graph.run(product)
        case cases.RmsNorm():
            normed = ggml.ggml_rms_norm(ctx, graph.floats(case.x.floats()), case.eps)
            return graph.run(ggml.ggml_mul(ctx, normed, graph.floats(case.weight.floats())))
        case cases.Swiglu():
            gate, up = graph.floats(case.gate.floats()), graph.floats(case.up.floats())
            return graph.run(ggml.ggml_swiglu_split(ctx, gate, up))


def _quantize(x: Floats, type: str, runtime: bool = False) -> Bytes:
    format = format_named(type)
    out = np.zeros(format.row_bytes(x.size), np.uint8)
    if runtime:  # `from_float` is the first field of the CPU's traits
        from_float = c_void_p.from_address(ggml.ggml_get_type_traits_cpu(format.kind)).value
        RowFunction(from_float or 0)(x.ctypes.data, out.ctypes.data, x.size)
    elif format.kind == Q8_1:  # no file holds it, so ggml_quantize_chunk does not know it
        _reference_quantizer(format.kind)(x.ctypes.data, out.ctypes.data, x.size)
    else:
        ggml.ggml_quantize_chunk(format.kind, x.ctypes.data, out.ctypes.data, 0, 1, x.size, None)
    return out


def _reference_quantizer(kind: int) -> Any:
    class Traits(ctypes.Structure):
        _fields_ = (("before", c_void_p * 6), ("from_float_ref", RowFunction))

    return Traits.from_address(ggml.ggml_get_type_traits(kind)).from_float_ref


class _Graph:
    def __init__(self, cleanup: ExitStack) -> None:
        self.cleanup = cleanup
        self.ctx = self._context(128 << 20, no_alloc=False)

    def _context(self, size: int, no_alloc: bool) -> int:
        ctx = ggml.ggml_init(InitParams(size, None, no_alloc))
        self.cleanup.callback(ggml.ggml_free, ctx)
        return int(ctx)

    def tensor(self, kind: int, shape: tuple[int, ...], data: Any) -> Any:
        tensor = _new_tensor(self.ctx, kind, shape)
        tensor.contents.array(np.uint8)[:] = np.frombuffer(data.tobytes(), np.uint8)
        return tensor

    def floats(self, x: Any) -> Any:
        return self.tensor(F32, x.shape, x)

    def stored(self, x: Floats, type: str) -> Any:
        return self.tensor(format_named(type).kind, x.shape, _quantize(x, type))

    def repacked(self, x: Floats, type: str) -> Any:
        """Weights in the buffer type that llama.cpp picks for them when it loads a model."""
        registry = ggml.ggml_backend_cpu_reg()
        address = ggml.ggml_backend_reg_get_proc_address(
            registry, b"ggml_backend_dev_get_extra_bufts"
        )
        extra = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)
        buffer_types, i = extra(ggml.ggml_backend_reg_dev_get(registry, 0)), 0
        while buffer_types[i] and b"REPACK" not in ggml.ggml_backend_buft_name(buffer_types[i]):
            i += 1
        if not buffer_types[i]:
            raise UpstreamError("this build of upstream cannot repack weights")
        ctx, data = self._context(1 << 16, no_alloc=True), _quantize(x, type)
        tensor = _new_tensor(ctx, format_named(type).kind, x.shape)
        buffer = ggml.ggml_backend_alloc_ctx_tensors_from_buft(ctx, buffer_types[i])
        self.cleanup.callback(ggml.ggml_backend_buffer_free, buffer)
        ggml.ggml_backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
        return tensor

    def view(self, tensor: Any, window: cases.Window) -> Any:
        # ggml_view_4d cannot be told the stride between blocks, so fill in an empty view.
        view = ggml.ggml_view_4d(self.ctx, tensor, 0, 0, 0, 0, 0, 0, 0, window.offset)
        view.contents.ne[:], view.contents.nb[:] = window.shape[::-1], window.strides[::-1]
        return view

    def run(self, result: Any, read: bool = True) -> np.ndarray:
        graph = ggml.ggml_new_graph(self.ctx)
        ggml.ggml_build_forward_expand(graph, result)
        if ggml.ggml_graph_compute_with_ctx(self.ctx, graph, 1) != 0:
            raise UpstreamError("ggml could not compute this case")
        return result.contents.array(np.float32).copy() if read else np.empty(0)


def _new_tensor(ctx: int, kind: int, shape: tuple[int, ...]) -> Any:
    return ggml.ggml_new_tensor(ctx, kind, len(shape), (ctypes.c_int64 * 4)(*shape[::-1]))
