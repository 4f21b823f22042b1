"""Every use of a private part of Numba.

No other module imports `numba.core` or reads Numba's private attributes, so this is the one file
to revisit for a new Numba release. tests/jit/test_compat.py checks each name that it relies on.
"""

import functools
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
    runtime,
    serialize,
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
CPU_FLAGS = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

# Numba's settings that change the machine code, apart from those that name the processor.
CODE_SETTINGS = ("OPT", "BOUNDSCHECK", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT")


def code_settings() -> dict[str, Any]:
    return {name: getattr(config, name) for name in CODE_SETTINGS}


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
    """Keeps a function as LLVM instructions, for its callers to link in and optimise.

    Numba normally optimises each function with all its callees and makes machine code for it, so
    a function five calls deep is compiled five times. Skipping that halves the time to compile.
    """

    def add_ir_module(self, module: Any) -> None:
        # Copying a large function into each of its callers takes long, and gains nothing.
        for function in module.functions:
            if function.blocks and "alwaysinline" not in function.attributes:
                function.attributes.add("noinline")
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        """Run just enough passes to shrink what callers copy. Numba's take far longer."""
        module.data_layout = self._codegen._data_layout
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, self._codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0  # As for any function without a Python wrapper.

    @property
    def codegen(self) -> Any:
        """With no machine code there is no environment to set, and kernels never read theirs."""
        return SimpleNamespace(set_env=lambda name, environment: None)


class _CalleePipeline(compiler.Compiler):
    def compile_extra(self, function: Any) -> Any:
        target = self.state.targetctx.codegen()
        self.state.library = _UnoptimizedLibrary(target, function.__qualname__)
        return super().compile_extra(function)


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


def jit_entry(
    function: Callable[..., Any], store: Any, *, uses_threads: bool, **options: Any
) -> Any:
    """`numba.njit` for a function that Python calls, with its machine code kept in `store`.

    `store` is a `KernelStore`. Only a parallel function gets Numba's runtime. Without it, threads
    that share an array do not compete for its reference count.
    """
    dispatcher = numba.njit(
        function,
        parallel=uses_threads,
        _nrt=uses_threads,
        no_cfunc_wrapper=not uses_threads,
        **options,
    )
    dispatcher._cache = _StoreAsCache(store, needs_runtime=uses_threads)
    load_or_compile = dispatcher.compile

    def under_lock(kinds: Any) -> Any:
        with store.lock(kinds):
            return load_or_compile(kinds)

    dispatcher.compile = under_lock
    return dispatcher


def definition_of(value: Any) -> tuple[Any, ...] | None:
    """What a compiled function or an intrinsic was made from. None for any other value."""
    if isinstance(value, extending._Intrinsic):
        return (value._defn,)
    if extending.is_jitted(value):
        return value.py_func, value.targetoptions, value._compiler.pipeline_class
    return None


def wrap_compiling(dispatcher: Any, wrapper: Callable[..., Any]) -> None:
    """Have a call with new argument types compile through `wrapper(compile, *arguments)`."""
    dispatcher._compile_for_args = functools.partial(wrapper, dispatcher._compile_for_args)


class _StoreAsCache:
    """What a Numba dispatcher expects of its disk cache."""

    cache_path = None

    def __init__(self, store: Any, needs_runtime: bool) -> None:
        self._store = store
        self._needs_runtime = needs_runtime

    def load_overload(self, kinds: Any, context: Any) -> Any:
        if (saved := self._store.load(kinds)) is None:
            return None
        # Numba's own cache first imports its whole compiler, which takes about half a second.
        if self._needs_runtime:
            runtime.rtsys.initialize(context)
        return compiler.CompileResult._rebuild(context, *serialize.loads(saved))

    def save_overload(self, kinds: Any, compiled: Any) -> None:
        # Code that holds an address in this process would be wrong in another.
        if not compiled.library.has_dynamic_globals:
            self._store.save(kinds, serialize.dumps(compiled._reduce()))


# No kernel refers to these, but they shape its machine code.
COMPILER_PARTS = jit_callee, jit_entry


def compile_for(dispatcher: Any, kinds: Sequence[Any]) -> Any:
    """The function compiled for these argument types, for the helpers below."""
    dispatcher.compile(tuple(kinds))
    return dispatcher.overloads[tuple(kinds)]


def unchecked_entry(dispatcher: Any, arguments: Sequence[Any]) -> Callable[..., Any]:
    """The code for these arguments' types. It takes any later ones to have the same types."""
    return compile_for(dispatcher, [*map(numba.typeof, arguments)]).entry_point


def fixed_signatures(dispatcher: Any) -> list[tuple[Any, ...]]:
    """The argument types of a function that was declared with signatures, and takes no others."""
    return [] if dispatcher._can_compile else dispatcher.signatures


def return_type(compiled: Any) -> Any:
    return compiled.signature.return_type


def c_address(compiled: Any) -> int:
    """The address at which a function can be called as C."""
    return types.CompileResultWAP(compiled).address


class Lowering:
    """What an intrinsic needs from Numba's target context while it writes instructions."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def nothing(self) -> Any:
        """What an intrinsic with no result returns."""
        return self._context.get_dummy_value()

    def llvm_type(self, kind: Any) -> Any:
        return self._context.get_value_type(kind)

    def data_and_shape(self, builder: Any, kind: Any, array: Any) -> tuple[Any, list[Any]]:
        parts = self._context.make_array(kind)(self._context, builder, array)
        return parts.data, unpack_tuple(builder, parts.shape)

    def array_over(self, builder: Any, kind: Any, data: Any, length: Any) -> Any:
        """A 1-D array on memory that it does not own."""
        array = self._context.make_array(kind)(self._context, builder)
        array.data = builder.bitcast(data, array.data.type)
        array.nitems = length
        array.itemsize = length.type(kind.dtype.bitwidth // 8)
        array.shape = make_array(builder, [length])
        array.strides = make_array(builder, [array.itemsize])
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

    def call_fails(self, builder: Any, compiled: Any, values: Sequence[Any]) -> Any:
        """Call a compiled function, and give whether it raised an exception."""
        self._context.add_linking_libs([compiled.library])
        status, _ = self._context.call_internal_no_propagate(
            builder, compiled.fndesc, compiled.signature, values
        )
        return status.is_error
