"""Decorators that compile kernels with Numba."""

import logging
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numba.core import compiler, event
from numba.core.registry import cpu_target

from rlwire.glue.numerics.kernel_cache import acquire_compile_notice, enable_kernel_cache

# Sums may be reordered and fused, but NaN and infinity keep their IEEE semantics.
_FASTMATH_FLAGS = {"reassoc", "contract", "nsz"}


def _create_decorator[Function: Callable[..., Any]](
    **jit_options: Any,
) -> Callable[[Function], Function]:
    # Without Numba's runtime a kernel cannot allocate, and slices need no reference counting.
    # The option is private, and only an optimization.
    if hasattr(cpu_target.options, "_nrt"):
        jit_options["_nrt"] = False

    def compile_lazily(function: Function) -> Function:
        dispatcher = numba.njit(error_model="numpy", no_cfunc_wrapper=True, **jit_options)(function)
        if dispatcher is function:  # NUMBA_DISABLE_JIT=1. Compiled code does not warn on overflow.
            return np.errstate(all="ignore")(function)
        if jit_options.get("pipeline_class") is not _InlineCompiler:
            enable_kernel_cache(dispatcher)
        return cast(Function, dispatcher)

    return compile_lazily


class _InlineCompiler(compiler.Compiler):  # type: ignore[misc]
    """Leaves optimization and machine code to each calling kernel, which alone is cached."""

    def __init__(self, typing_context: Any, target_context: Any, _: Any, *arguments: Any) -> None:
        library = target_context.codegen().create_library("inline")
        library._optimize_final_module = lambda: None
        library._finalize_specific = lambda: None
        super().__init__(typing_context, target_context, library, *arguments)


kernel = _create_decorator()
"""Compiles with strict IEEE arithmetic. Indexing is unchecked, and nothing can be allocated."""

vector_kernel = _create_decorator(fastmath=_FASTMATH_FLAGS, nogil=True)
"""Compiles a kernel with long loops over features: sums are vectorized, and the GIL is released."""

subroutine = _create_decorator(fastmath=_FASTMATH_FLAGS, no_cpython_wrapper=True)
"""Compiles a long or rarely used function that only kernels can call."""

inline = _create_decorator(
    fastmath=_FASTMATH_FLAGS,
    forceinline=True,
    no_cpython_wrapper=True,
    pipeline_class=_InlineCompiler,
)
"""Compiles a function that only kernels can call, and that LLVM inlines into each of them."""

strict_inline = _create_decorator(
    fastmath=False, forceinline=True, no_cpython_wrapper=True, pipeline_class=_InlineCompiler
)
"""Like `inline`, but with strict IEEE arithmetic."""

entry_point = _create_decorator(fastmath=False, no_cpython_wrapper=True)
"""Compiles a function that is only called through its address."""

macro = _create_decorator(inline="always")
"""Expands a function in its caller, whose arithmetic it uses. It can return records and slices."""


def intrinsic(python_function: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator for a Numba intrinsic, which is `python_function` if JIT is disabled."""
    if numba.config.DISABLE_JIT:
        return lambda _: python_function
    return cast(Callable[[Callable[..., Any]], Any], numba.extending.intrinsic(prefer_literal=True))


class _CompileListener(event.Listener):  # type: ignore[misc]
    """Logs one notice when the first rlwire kernel starts to compile."""

    has_fired = False

    def on_start(self, compile_event: Any) -> None:
        module_name = compile_event.data["dispatcher"].py_func.__module__
        if not self.has_fired and module_name.startswith("rlwire"):
            self.has_fired = True
            if acquire_compile_notice():
                logging.getLogger("rlwire").warning("compiling kernels for this machine, once")

    def on_end(self, compile_event: Any) -> None:
        pass


event.register("numba:compile", _CompileListener())
