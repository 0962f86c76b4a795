"""Calling compiled kernels one after another, with no Python between them.

A *program* is an array of 64-bit words. For each call it has a stub's address, the kernel's
address, a count, and that many words of arguments as Numba passes them. A stub is a few
instructions that load the words and make the call. There is one for each signature.
"""

import struct
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, is_jitted

from ..ctrl_c import ctrl_c_between_passes
from ..jit import kernel
from ..numba_internals import SUCCESSES, compiler_lock, entry_for

_I64 = ir.IntType(64)
_STUB = ir.FunctionType(ir.IntType(32), [_I64, _I64])  # (kernel, &words) -> status
_LAYOUTS = {int: "q", bool: "?7x", float: "d", np.float32: "f4x"}

_entries: dict[Any, tuple[int, int]] = {}


def encode(function: Any, arguments: tuple[Any, ...]) -> bytes | None:
    """The words for a call that has been made before, or None if it needs Python.

    They hold the arrays' addresses, so the caller must keep the arrays alive.
    """
    if not is_jitted(function):
        return None
    words, key = [], [function]
    for value in _flat(arguments):
        if isinstance(value, np.ndarray):
            fields = [0, 0, value.size, value.itemsize, value.ctypes.data]  # 0, 0: it has no owner
            fields += value.shape + value.strides
            words.append(struct.pack(f"{len(fields)}q", *fields))
            key.append((value.dtype, value.ndim, value.flags.c_contiguous, value.flags.writeable))
        elif type(value) in _LAYOUTS:
            words.append(struct.pack(_LAYOUTS[type(value)], value))
            key.append(type(value))
        else:
            return None
    if tuple(key) not in _entries:
        if (entry := _entry(function, arguments)) is None:
            return None
        _entries[tuple(key)] = entry
    return struct.pack("3q", *_entries[tuple(key)], sum(map(len, words)) // 8) + b"".join(words)


def _flat(arguments: tuple[Any, ...]) -> Iterator[Any]:
    """Numba passes a tuple as its items."""
    for value in arguments:
        yield from _flat(value) if isinstance(value, tuple) else [value]


@kernel
def run(program: np.ndarray) -> int:
    """Make the calls. Return the number of the first that raised an error, or -1."""
    at = n_done = 0
    while at < len(program):
        status = _call(program[at], program[at + 1], program.ctypes.data + 8 * (at + 3))
        if status not in SUCCESSES:
            return n_done
        at, n_done = at + 3 + program[at + 2], n_done + 1
    return -1


@intrinsic
def _call(_: Any, stub: Any, function: Any, words: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.call(builder.inttoptr(values[0], _STUB.as_pointer()), values[1:])

    return types.int32(*[types.int64] * 3), generate


@ctrl_c_between_passes()
@compiler_lock
def _entry(function: Any, arguments: tuple[Any, ...]) -> tuple[int, int] | None:
    """The addresses of the stub and of the kernel."""
    if (found := entry_for(function, arguments)) is None:
        return None
    signature, address = found
    return _stub(signature).get_function_address("stub"), address


def _stub(signature: ir.FunctionType) -> Any:
    module = ir.Module()
    stub = ir.Function(module, _STUB, "stub")
    builder = ir.IRBuilder(stub.append_basic_block())
    (function, words), (result, error, *parameters) = stub.args, signature.args
    arguments = [builder.alloca(result.pointee), builder.alloca(error.pointee)]
    for i, parameter in enumerate(parameters):
        word = builder.inttoptr(builder.add(words, _I64(8 * i)), parameter.as_pointer())
        arguments.append(builder.load(word))
    builder.ret(builder.call(builder.inttoptr(function, signature.as_pointer()), arguments))
    return _compiled(str(module))


@cache  # which also keeps the code alive
def _compiled(assembly: str) -> Any:
    machine = binding.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(assembly), machine)
    engine.finalize_object()
    return engine
