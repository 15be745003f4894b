"""Kernels that are bound to their arrays once, and then called through function pointers.

Passing an array from Python to Numba costs about as much as a step of a small task. So a step
kernel takes only `lanes` from its caller, and reads its other arguments from a block of memory that
`bind` fills. All bound kernels have the same native signature, so one compiled loop can call any
sequence of them, and no kernel is compiled again for each pair of agent and environment.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Concatenate, NamedTuple

import numba
import numpy as np

from rlwire.glue.arrays import Array, Ints
from rlwire.glue.numerics import compilation
from rlwire.glue.numerics.calling_convention import (
    call_kernel,
    decode_arguments,
    describe_type,
    encode_arguments,
    format_constant_extents,
    get_entry_signature,
)
from rlwire.glue.numerics.compilation import inline, vector_kernel
from rlwire.glue.numerics.compile_errors import explain_compile_errors

# Called with the stepped lanes. It returns those that diverged, or None.
Handler = Callable[[Ints], Sequence[int] | None]
# The results of `describe_type` and of `format_constant_extents` for a kernel's arguments.
_Signature = tuple[Any, str]

COMPLETED = -1  # The result of `run_kernels` if no kernel requested its handler.


class BoundKernel(NamedTuple):
    """One stage of a step.

    Attributes:
        handler: Python code that runs after the kernel, if the kernel returns True.
        function: The kernel's address, or a callable if JIT is disabled. 0 if there is no kernel.
        words: The encoded arguments.
        arguments: The arguments themselves, which must outlive the pointers in `words`.
    """

    handler: Handler | None
    function: Any = 0
    words: Array = np.zeros(0, np.int64)
    arguments: tuple[Any, ...] = ()

    def with_handler(self, handler: Handler) -> BoundKernel:
        """Return a copy that calls `handler` whenever the kernel returns True."""
        return self._replace(handler=handler)


def create_python_stage(handler: Handler) -> BoundKernel:
    """Return a stage without a kernel, which calls `handler` in every step."""
    return BoundKernel(handler)


@dataclass
class StepKernel[**Arguments]:
    """A kernel whose first parameter is `lanes`, and that returns a bool or None.

    Its other arguments are C-contiguous arrays, scalars, None, or plain tuples of these. An array
    with an entry for each of `lanes` may be longer than `lanes`.

    Attributes:
        body: The function, which is inlined into an entry point for each type of arguments.
        has_constant_shapes: Set by `with_constant_shapes`.
    """

    body: Callable[Concatenate[Ints, Arguments], bool | None]
    has_constant_shapes: bool = False
    _compilations: dict[_Signature, tuple[int, Any]] = field(default_factory=dict, init=False)

    def bind(self, *arguments: Arguments.args, **_: Arguments.kwargs) -> BoundKernel:
        """Return this kernel with positional `arguments`, and compile it for them if necessary."""
        if numba.config.DISABLE_JIT:
            body: Any = self.body
            return BoundKernel(None, lambda lanes: body(lanes, *arguments))
        extents = format_constant_extents(arguments) if self.has_constant_shapes else ""
        address = self.compile((describe_type(arguments), extents))
        return BoundKernel(None, address, encode_arguments(arguments), arguments)

    @property
    def signatures(self) -> list[_Signature]:
        """The signatures that are compiled so far, as for a Numba dispatcher."""
        return list(self._compilations)

    def compile(self, signature: _Signature) -> int:
        """Compile or load the entry point for `signature` once, and return its address."""
        if signature not in self._compilations:
            self._compilations[signature] = self._compile_entry_point(*signature)
        address, _dispatcher = self._compilations[signature]
        return address

    def _compile_entry_point(self, description: Any, extents: str) -> tuple[int, Any]:
        """Return the address of the machine code, and the dispatcher that owns it."""
        body: Any = self.body

        def call_body(lanes: Any, lane_count: int, words: Any) -> bool:
            return bool(body(*decode_arguments(lanes, lane_count, words, extents)))

        # The name must identify the code, since the symbols of all cache files share a linker.
        call_body.__module__ = body.__module__
        call_body.__name__ = body.__name__
        call_body.__qualname__ = f"{body.__name__} {extents}"
        dispatcher: Any = compilation.entry_point(call_body)
        signature = get_entry_signature(description)
        with explain_compile_errors(body.__name__):
            dispatcher.compile(signature)
        compiled = dispatcher.overloads[signature]
        return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name), dispatcher


def step_kernel[**Arguments](
    function: Callable[Concatenate[Ints, Arguments], bool | None],
) -> StepKernel[Arguments]:
    """Make a `StepKernel` with strict IEEE arithmetic."""
    return StepKernel(compilation.strict_inline(function))


def vector_step_kernel[**Arguments](
    function: Callable[Concatenate[Ints, Arguments], bool | None],
) -> StepKernel[Arguments]:
    """Make a `StepKernel` with long loops over features, whose sums may be reordered."""
    return StepKernel(inline(function))


def with_constant_shapes[**Arguments](kernel: StepKernel[Arguments]) -> StepKernel[Arguments]:
    """Return `kernel`, compiled separately for dense features, sparse ones, and a single line.

    The loops over a row, or over the active rows, then disappear where they have one iteration.
    """
    return replace(kernel, has_constant_shapes=True)


class KernelSequence:
    """Runs `stages` in order.

    Attributes:
        table: The argument of `run_kernels`, which is valid as long as this object exists.
        is_compiled: Whether every stage has a kernel.
    """

    def __init__(self, stages: Sequence[BoundKernel]) -> None:
        self._stages = stages
        self._stage_count = len(stages)
        self.is_compiled = all(stage.function for stage in stages)
        self.table: Any
        if numba.config.DISABLE_JIT:
            self.table = [stage.function for stage in stages]
        else:
            addresses = [(stage.function, stage.words.ctypes.data) for stage in stages]
            self.table = np.array(addresses, np.int64).reshape(-1, 2)

    def run(self, lanes: Ints) -> Sequence[int]:
        """Run all the stages for `lanes`, and return the lanes that diverged."""
        index = run_remaining_kernels(self.table, 0, lanes)
        return () if index == COMPLETED else self.resume(lanes, index)

    def resume(self, lanes: Ints, index: int) -> Sequence[int]:
        """Call the handler of stage `index`, run the later stages, and return diverged lanes."""
        diverged: list[int] = []
        while index != COMPLETED:
            handler = self._stages[index].handler
            assert handler is not None
            diverged += handler(lanes) or ()
            if index + 1 == self._stage_count:
                break
            index = run_remaining_kernels(self.table, index + 1, lanes)
        return diverged


@inline
def run_kernels(table: Any, start: int, stop: int, lanes: Ints) -> int:
    """Run stages `start` to `stop` − 1. Return the first that needs its handler, or COMPLETED."""
    for index in range(start, stop):
        if call_kernel(table, index, lanes):
            return index
    return COMPLETED


@vector_kernel
def run_remaining_kernels(table: Any, start: int, lanes: Ints) -> int:
    """Call `run_kernels` from Python, for the stages from `start` on."""
    return run_kernels(table, start, len(table), lanes)


@step_kernel
def copy_rows(lanes: Ints, source: Array, target: Array) -> None:
    """Convert each row of `source` to the dtype of `target`, whose rows may be longer."""
    for i in range(len(lanes)):
        for j in range(source.shape[1]):
            target[i, j] = source[i, j]
