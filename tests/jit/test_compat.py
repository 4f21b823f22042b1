"""The private parts of Numba that fastproto relies on. A failure here names the one that went."""

import ast
import pkgutil
import re

import numba
import pytest
from numba.core import compiler_machinery
from support import ROOT

from fastproto._jit import compat

COMPAT = ROOT / "fastproto" / "_jit" / "compat.py"
MODULES = {
    "cgutils": "numba.core.cgutils",
    "codegen": "numba.core.codegen",
    "compiler": "numba.core.compiler",
    "compiler_lock": "numba.core.compiler_lock",
    "errors": "numba.core.errors",
    "extending": "numba.core.extending",
    "runtime": "numba.core.runtime",
    "parallel": "numba.np.ufunc.parallel",
    "config": "numba.core.config",
    "registry": "numba.core.registry",
    "types": "numba.core.types",
    "appdirs": "numba.misc.appdirs",
}
# Members that compat.py overrides, or reaches through an object rather than a module.
MEMBERS = {
    "numba.core.codegen.JITCodeLibrary": "add_ir_module finalize codegen get_pointer_to_function "
    "_get_module_for_linking",
    "numba.core.compiler.Compiler": "compile_extra define_pipelines",
    "numba.core.compiler.CompileResult": "library fndesc signature target_context",
    "numba.core.cpu.CPUContext": "add_linking_libs call_internal call_internal_no_propagate "
    "codegen get_arg_packer get_dummy_value get_value_type make_array make_tuple",
    "numba.core.datamodel.ArgPacker": "argument_types as_arguments from_arguments",
    "numba.core.cpu.CPUTargetOptions": "_nrt no_cpython_wrapper no_cfunc_wrapper forceinline",
    "numba.core.runtime.rtsys": "initialize",
    "llvmlite.binding.ffi.lib._lock._lock": "_is_owned",
    "numba.core.compiler_lock.global_compiler_lock._lock": "_is_owned",
    "numba.core.types.StarArgTuple": "from_types",
}


def _names_in_source():
    for node in ast.walk(ast.parse(COMPAT.read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in MODULES:
            yield f"{MODULES[node.value.id]}.{node.attr}"


NAMES = {*_names_in_source()} | {
    f"{owner}.{member}" for owner, members in MEMBERS.items() for member in members.split()
}


@pytest.mark.parametrize("name", sorted(NAMES))
def test_numba_still_has(name):
    numba.get_num_threads()  # Some names appear only once the threads have started.
    owner, _, member = name.rpartition(".")
    assert hasattr(pkgutil.resolve_name(owner), member), f"Numba {numba.__version__} has no {name}"


@pytest.mark.parametrize("name", ["overloads", "get_call_template", "_can_compile"])
def test_a_dispatcher_still_has(name):
    assert hasattr(numba.njit(lambda: 0), name)


def test_numba_still_has_each_pass_that_kernels_skip():
    known = {each.name() for each in compiler_machinery._pass_registry._registry}
    assert set(compat.IDLE_PASSES) <= known


def test_numba_still_has_each_setting_in_the_cache_key():
    assert list(compat.code_settings()) == list(compat.CODE_SETTINGS)


def test_the_list_of_modules_is_complete():
    imported = {
        f"{node.module}.{alias.name}"
        for node in ast.walk(ast.parse(COMPAT.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("numba.")
        for alias in node.names
    }
    assert imported == set(MODULES.values())


def test_no_other_module_reaches_into_numba():
    private = re.compile(
        r"numba\.(core|misc|np|config)\b|\.overloads\b|\bcontext\.(get|make|call|add)_\w+\("
    )
    sources = (ROOT / "fastproto").rglob("*.py")
    assert [path for path in sources if private.search(path.read_text())] == [COMPAT]
