"""Loading the library, and the parts of ggml that llama-cpp-python does not bind."""

import ctypes
from collections import deque
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import llama_cpp as llama
import numpy as np
from llama_cpp._ggml import libggml as ggml

from ..documents import Provenance
from .child import COMMIT, PACKAGE, VERSION, UpstreamError

logged_errors: deque[str] = deque(maxlen=3)


@llama.llama_log_callback
def _log(level: int, text: bytes, _: Any) -> None:
    if level == 4:  # GGML_LOG_LEVEL_ERROR
        logged_errors.append(text.decode(errors="replace").strip())


llama.llama_log_set(_log, None)
llama.llama_backend_init()


def refusal(what: str) -> UpstreamError:
    return UpstreamError(f"upstream refused {what}: {'; '.join(logged_errors)}")


def provenance(options: str) -> Provenance:
    features = llama.llama_print_system_info().decode().removeprefix("CPU : ").split("|")
    cpu = " ".join(feature.split()[0] for feature in features if feature.strip())
    return Provenance(library=f"{PACKAGE} {VERSION}", commit=COMMIT, cpu=cpu, options=options)


class GgmlTensor(ctypes.Structure):
    def array(self, dtype: Any) -> np.ndarray:
        """A contiguous tensor's bytes, not copied."""
        raw = (ctypes.c_uint8 * ggml.ggml_nbytes(self)).from_address(self.data)
        return np.frombuffer(raw, dtype)


TensorPointer = ctypes.POINTER(GgmlTensor)
GgmlTensor._fields_ = [
    ("type", c_int),
    ("buffer", c_void_p),
    ("ne", c_int64 * 4),
    ("nb", c_size_t * 4),
    ("op", c_int),
    ("op_params", c_int * 16),
    ("flags", c_int),
    ("src", TensorPointer * 10),
    ("view_src", TensorPointer),
    ("view_offs", c_size_t),
    ("data", c_void_p),
    ("name", ctypes.c_char * 64),
]


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


RowFunction = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)  # source, target, n_values

_T, _P = TensorPointer, c_void_p
for _name, (_result, *_arguments) in {
    "ggml_init": (_P, InitParams),
    "ggml_free": (None, _P),
    "ggml_nbytes": (c_size_t, _T),
    "ggml_op_name": (c_char_p, c_int),
    "ggml_new_tensor": (_T, _P, c_int, c_int, _P),
    "ggml_view_4d": (_T, _P, _T, *[c_int64] * 4, *[c_size_t] * 4),
    "ggml_permute": (_T, _P, _T, *[c_int] * 4),
    "ggml_cpy": (_T, _P, _T, _T),
    "ggml_mul": (_T, _P, _T, _T),
    "ggml_mul_mat": (_T, _P, _T, _T),
    "ggml_mul_mat_set_hint": (None, _T, c_int),
    "ggml_rms_norm": (_T, _P, _T, c_float),
    "ggml_swiglu_split": (_T, _P, _T, _T),
    "ggml_rope_ext": (_T, _P, _T, _T, _T, *[c_int] * 3, *[c_float] * 6),
    "ggml_flash_attn_ext": (_T, _P, *[_T] * 4, *[c_float] * 3),
    "ggml_new_graph": (_P, _P),
    "ggml_build_forward_expand": (None, _P, _T),
    "ggml_graph_compute_with_ctx": (c_int, _P, _P, c_int),
    "ggml_quantize_chunk": (c_size_t, c_int, _P, _P, *[c_int64] * 3, _P),
    "ggml_get_type_traits": (_P, c_int),
    "ggml_get_type_traits_cpu": (_P, c_int),
    "ggml_backend_cpu_reg": (_P,),
    "ggml_backend_reg_dev_get": (_P, _P, c_size_t),
    "ggml_backend_reg_get_proc_address": (_P, _P, c_char_p),
    "ggml_backend_buft_name": (c_char_p, _P),
    "ggml_backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "ggml_backend_buffer_free": (None, _P),
    "ggml_backend_tensor_set": (None, _T, _P, c_size_t, c_size_t),
}.items():
    getattr(ggml, _name).restype, getattr(ggml, _name).argtypes = _result, _arguments
