"""Reading kernels.toml, the list of signatures that the build, `warm_up` and `prepare` compile."""

import ast
import functools
import importlib.resources
import itertools
import pkgutil
import tomllib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from fastproto._jit import signatures
from fastproto._jit.routines import Routine
from fastproto._jit.signatures import ArrayType, TupleType, ValueType

_SCALARS = {"bool": bool, "int": int, "float": float}


class Listed(NamedTuple):
    """A routine by name, so that another process can compile it."""

    name: str  # Dotted, within the package.
    key: Any  # A kernel's signature, a key into a table of routines, or None for a lone routine.

    @property
    def routine(self) -> Routine:
        found = _resolve(self.name)
        return found if self.key is None else found[self.key]

    @property
    def groups(self) -> set[str]:
        """The optional groups that must all be asked for, for this to be compiled."""
        classes = signatures.record_classes(self.key)
        names = {self.name.rpartition(".")[2], *(cls.__name__ for cls in classes)}
        return {group for group, members in _contents()["groups"].items() if names & {*members}}


@functools.cache
def _contents() -> dict[str, Any]:
    path = importlib.resources.files("fastproto._jit") / "kernels.toml"
    return tomllib.loads(path.read_text(encoding="utf-8"))


def _resolve(name: str) -> Any:
    module, _, member = name.rpartition(".")
    return pkgutil.resolve_name(f"fastproto.{module}:{member}")


def _syntax(text: str) -> Any:
    return ast.parse(f"({text})", mode="eval").body


def _tuples(cls: type, fields: list[ast.expr], module: str) -> list[Any]:
    choices = (_expand(field, module) for field in fields)
    return [TupleType(cls, choice) for choice in itertools.product(*choices)]


def _expand(node: ast.expr, module: str) -> list[Any]:
    """Every type that an expression stands for, in the signature of a kernel in this module."""
    match node:
        case ast.BinOp(left, ast.BitOr(), right):
            return _expand(left, module) + _expand(right, module)
        case ast.Constant(None):
            return [None]
        case ast.Name(name) if name in _SCALARS:
            return [_SCALARS[name]]
        case ast.Name(name):
            return _expand(_syntax(_contents()["types"][name]), module)
        case ast.Subscript(ast.Name(dtype), ast.Constant(int(ndim))):
            return [ArrayType(dtype, ndim)]
        case ast.Tuple(fields):
            return _tuples(tuple, fields, module)
        case ast.Call(ast.Name("Job"), fields):
            job = _contents()["job"]
            return _tuples(_resolve(job["class"]), fields + _syntax(job["rest"]).elts, module)
        case ast.Call(ast.Name(name), fields):
            return _tuples(_resolve(f"{module}.{name}"), fields, module)
        case ast.Call(dotted_name, fields):
            return _tuples(_resolve(ast.unparse(dotted_name)), fields, module)
    raise ValueError(f"kernels.toml has {ast.unparse(node)}, which is not a type.")


@functools.cache
def _kernels_in(table: str) -> list[Listed]:
    return [
        Listed(name, signature)
        for name, lines in _contents()[table].items()
        for line in lines
        for signature in _expand(_syntax(f"{line},"), name.rpartition(".")[0])
    ]


def _other_routines() -> Iterator[Listed]:
    for name in _contents()["routines"]:
        keys = found if isinstance(found := _resolve(name), dict) else [None]
        yield from (Listed(name, key) for key in keys)


def everything() -> list[Listed]:
    """Roughly from the slowest to compile to the quickest."""
    kernels = (*_kernels_in("fallbacks"), *_kernels_in("kernels"), *_kernels_in("helpers"))
    return [*kernels, *_other_routines()]


def within_groups(groups: Collection[str]) -> list[Listed]:
    """All that is in no optional group, and all that needs only these groups."""
    return [each for each in everything() if each.groups <= {*groups}]


def helpers() -> list[Listed]:
    """The small kernels that any search may need, such as those that check or merge."""
    return [*_kernels_in("helpers"), *_other_routines()]


@functools.cache
def fallbacks_for(job: ValueType) -> list[Listed]:
    """The kernels for this type of job, of the engines that build nothing."""
    return [each for each in _kernels_in("fallbacks") if each.key.fields[0] == job]
