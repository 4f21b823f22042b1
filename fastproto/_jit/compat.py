"""Every use of a private part of Numba.

No other module imports `numba.core` or reads Numba's private attributes, so this is the one file
to revisit for a new Numba release. tests/jit/test_compat.py checks each name that it relies on.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numba
from llvmlite import binding
from llvmlite.binding import ffi
from numba.core import (
    cgutils,
    codegen,
    compiler,
    compiler_lock,
    config,
    errors,
    extending,
    registry,
    runtime,
    types,
)
from numba.misc import appdirs
from numba.np.ufunc import parallel

# Helpers for writing LLVM instructions.
stack_slot = cgutils.alloca_once
stack_copy = cgutils.alloca_once_value
declare_function = cgutils.get_or_insert_function
field_address = cgutils.gep_inbounds
is_null = cgutils.is_null
make_struct = cgutils.make_anonymous_struct
make_array = cgutils.pack_array
unpack_tuple = cgutils.unpack_tuple

# The type of any named tuple, and that of the `*arguments` which an intrinsic receives.
RecordType = types.BaseNamedTuple
star_arguments = types.StarArgTuple.from_types

CompilingError = errors.NumbaError, errors.UnsupportedBytecodeError

JIT_IS_DISABLED = bool(config.DISABLE_JIT)
CHECKS_BOUNDS = bool(config.BOUNDSCHECK)
CPU_NAME = config.CPU_NAME  # None unless NUMBA_CPU_NAME is set.

# Numba's settings that change the machine code, apart from those that name the processor.
CODE_SETTINGS = ("OPT", "BOUNDSCHECK", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT")


def code_settings() -> dict[str, Any]:
    return {name: getattr(config, name) for name in CODE_SETTINGS}


def has_default_settings() -> bool:
    """Vectorising is not compared: its defaults differ between releases, and it changes no bit."""
    return int(config.OPT) == 3 and not (config.BOUNDSCHECK or config.DEBUGINFO_DEFAULT)


def optimization_level() -> int:
    """At least 1, since only optimising removes the addresses that Numba puts in its output."""
    return max(1, int(config.OPT))


def host_cpu_flags() -> str:
    """Such as "+avx2,-avx512f". NUMBA_ENABLE_AVX=0 turns those off."""
    return codegen.get_host_cpu_features()


def chosen_cpu_flags() -> str | None:
    """NUMBA_CPU_FEATURES. It is empty if only NUMBA_CPU_NAME is set, to "generic"."""
    return config.CPU_FEATURES


def install_runtime_symbols() -> None:
    """Tell LLVM where Numba's C helpers are, and the maths functions on every system."""
    runtime.rtsys.initialize(registry.cpu_target.target_context)


def run_passes(module: Any, machine: Any) -> None:
    """LLVM's standard optimisations, under Numba's settings."""
    options = binding.create_pipeline_tuning_options(speed_level=optimization_level())
    options.loop_vectorization = bool(config.LOOP_VECTORIZE)
    options.slp_vectorization = bool(config.SLP_VECTORIZE)
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)


def chosen_cache_folder() -> str:
    """NUMBA_CACHE_DIR, or an empty string."""
    return config.CACHE_DIR


def user_cache_folder(application: str) -> str:
    return appdirs.user_cache_dir(application, appauthor=False)


def threads_have_started() -> bool:
    return parallel._is_initialized


def thread_count() -> int:
    """What `numba.get_num_threads` gives, without starting the threads as it does."""
    return parallel._get_num_threads() if parallel._is_initialized else config.NUMBA_NUM_THREADS


# The plain re-entrant locks inside Numba's and llvmlite's own. Those are taken in Python code,
# where an interrupt can leave them held.
COMPILER_LOCK = compiler_lock.global_compiler_lock._lock
_LLVM_LOCK = ffi.lib._lock._lock


def lock_compiler() -> None:
    """Wait until no other thread is inside Numba's compiler or LLVM, and keep them out."""
    COMPILER_LOCK.acquire()
    _LLVM_LOCK.acquire()


def unlock_compiler() -> None:
    _LLVM_LOCK.release()
    COMPILER_LOCK.release()


def is_inside_compiler() -> bool:
    """Whether this thread holds the compiler's lock."""
    return COMPILER_LOCK._is_owned()


def release_stray_llvm_lock() -> None:
    """Ctrl-C can leave this thread holding it, if it lands in the finaliser of an LLVM object."""
    while _LLVM_LOCK._is_owned():
        _LLVM_LOCK.release()


class _UnoptimizedLibrary(codegen.JITCodeLibrary):
    """Keeps one function as LLVM instructions, for `linked` to put together with the others.

    Numba normally links each function with all its callees, optimises the lot and makes machine
    code for it, so a function five calls deep is compiled five times.
    """

    def add_ir_module(self, module: Any) -> None:
        # Copying a large function into each of its callers takes long, and gains nothing.
        for function in module.functions:
            if function.blocks and "alwaysinline" not in function.attributes:
                function.attributes.add("noinline")
        self._final_module.link_in(binding.parse_assembly(cgutils.normalize_ir_text(str(module))))

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0  # As for any function without a Python wrapper.

    @property
    def codegen(self) -> Any:
        """With no machine code there is no environment to set, and kernels never read theirs."""
        return SimpleNamespace(set_env=lambda name, environment: None)


# Numba's passes for features that no kernel uses. Each would analyse every function once more.
IDLE_PASSES = (
    *("with_lifting", "inline_closure_likes", "make_function_op_code_to_jit_function"),
    *("inline_inlinables", "find_literally", "literal_unroll", "LiteralPropagation"),
    *("inline_overloads", "nopython_rewrites", "rewrite_semantic_constants"),
)


class _CalleePipeline(compiler.Compiler):
    def compile_extra(self, function: Any) -> Any:
        target = self.state.targetctx.codegen()
        self.state.library = _UnoptimizedLibrary(target, function.__qualname__)
        return super().compile_extra(function)

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [each for each in pipeline.passes if each[0].name() not in IDLE_PASSES]
        pipeline.finalize()
        return [pipeline]


def jit_callee(function: Callable[..., Any], **options: Any) -> Any:
    """`numba.njit` for a function that only compiled code calls. It cannot allocate."""
    if JIT_IS_DISABLED:
        return function
    dispatcher = numba.njit(
        function,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        pipeline_class=_CalleePipeline,
        _nrt=False,
        **options,
    )
    call_template = dispatcher.get_call_template

    def without_literals(kinds: Any, named: Any) -> Any:
        # Numba would compile once more for each constant passed in, or that starts a counter.
        return call_template([*map(types.unliteral, kinds)], named)

    dispatcher.get_call_template = without_literals
    return dispatcher


def jit_parallel(function: Callable[..., Any], **options: Any) -> Any:
    """`numba.njit(parallel=True)`, for a function that only compiled code calls."""
    return numba.njit(
        function, parallel=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **options
    )


def definition_of(value: Any) -> tuple[Any, ...] | None:
    """What a compiled function or an intrinsic was made from. None for any other value."""
    if isinstance(value, extending._Intrinsic):
        return (value._defn,)
    if extending.is_jitted(value):
        return value.py_func, value.targetoptions, value._compiler.pipeline_class
    return None


def compile_for(dispatcher: Any, kinds: Sequence[Any]) -> Any:
    """The function compiled for these argument types, for the helpers below."""
    dispatcher.compile(tuple(kinds))
    return dispatcher.overloads[tuple(kinds)]


def fixed_signatures(dispatcher: Any) -> list[tuple[Any, ...]]:
    """The argument types of a function that was declared with signatures, and takes no others."""
    return [] if dispatcher._can_compile else dispatcher.signatures


def return_type(compiled: Any) -> Any:
    return compiled.signature.return_type


def linked(module: Any, callee: Any) -> Any:
    """Parse a module that calls a compiled function, and link in that and all of its callees."""
    whole = binding.parse_assembly(str(module))
    libraries = [callee.library]
    for library in libraries:
        if isinstance(library, _UnoptimizedLibrary):
            whole.link_in(library._final_module, preserve=True)
            libraries += [
                new for new in dict.fromkeys(library._linking_libraries) if new not in libraries
            ]
    # Numba's own go last, since the linker takes from them only what has been asked for so far.
    for library in libraries:
        if not isinstance(library, _UnoptimizedLibrary):
            whole.link_in(library._get_module_for_linking(), preserve=True)
    return whole


def holds_an_address(module: Any) -> bool:
    """Whether optimised code refers to an object in this process, such as a large array."""
    return any(each.name.startswith("numba.dynamic.globals") for each in module.global_variables)


class Lowering:
    """What an intrinsic needs from Numba's target context while it writes instructions."""

    def __init__(self, context: Any) -> None:
        self._context = context

    @classmethod
    def calling(cls, compiled: Any) -> "Lowering":
        """For code outside any of Numba's functions, which will call this one."""
        return cls(compiled.target_context)

    def make_tuple(self, builder: Any, kind: Any, values: Sequence[Any]) -> Any:
        return self._context.make_tuple(builder, kind, values)

    def nothing(self) -> Any:
        """What an intrinsic with no result returns."""
        return self._context.get_dummy_value()

    def llvm_type(self, kind: Any) -> Any:
        return self._context.get_value_type(kind)

    def data_and_shape(self, builder: Any, kind: Any, array: Any) -> tuple[Any, list[Any]]:
        parts = self._context.make_array(kind)(self._context, builder, array)
        return parts.data, unpack_tuple(builder, parts.shape)

    def array_over(self, builder: Any, kind: Any, data: Any, shape: Sequence[Any]) -> Any:
        """A C-ordered array on memory that it does not own."""
        array = self._context.make_array(kind)(self._context, builder)
        array.data = builder.bitcast(data, array.data.type)
        array.itemsize = shape[0].type(getattr(kind.dtype, "bitwidth", 8) // 8)
        strides = itertools.accumulate(shape[:0:-1], builder.mul, initial=array.itemsize)
        array.strides = make_array(builder, [*strides][::-1])
        array.shape = make_array(builder, shape)
        array.nitems = functools.reduce(builder.mul, shape)
        return array._getvalue()

    def parameter_types(self, kinds: Sequence[Any]) -> Sequence[Any]:
        """The LLVM parameters of a function that takes these types, one for each field."""
        return self._context.get_arg_packer(kinds).argument_types

    def to_parameters(self, builder: Any, kinds: Sequence[Any], values: Sequence[Any]) -> Any:
        return self._context.get_arg_packer(kinds).as_arguments(builder, values)

    def from_parameters(self, builder: Any, kinds: Sequence[Any], parameters: Any) -> Any:
        return self._context.get_arg_packer(kinds).from_arguments(builder, parameters)

    def call(self, builder: Any, compiled: Any, values: Sequence[Any]) -> Any:
        """Call a compiled function, and pass on any exception that it raises."""
        self._context.add_linking_libs([compiled.library])
        return self._context.call_internal(builder, compiled.fndesc, compiled.signature, values)

    def try_call(self, builder: Any, compiled: Any, values: Sequence[Any]) -> tuple[Any, Any]:
        """Call a function that `linked` will add. Gives whether it raised, and its result."""
        status, result = self._context.call_internal_no_propagate(
            builder, compiled.fndesc, compiled.signature, values
        )
        return status.is_error, result
