"""Compiling ahead of time, and describing this installation."""

import importlib.metadata
import platform
from collections.abc import Iterable
from typing import Any

import numba
from llvmlite import binding

from fastproto._jit import cache, kernel_list, precompiled, target, threads
from fastproto._jit.bulk import compile_missing
from fastproto._metrics.catalogue import definition_of

__all__ = ["show_config", "warm_up"]

_PACKAGES = ("numpy", "numba", "llvmlite", "scipy", "scikit-learn")


def warm_up(metrics: Iterable[Any] = (), *, sparse: bool = False, filters: bool = False) -> None:
    """Compile on all cores whatever the installation lacks, so that no later call has to.

    The code goes into the disk cache. It serves every processor that has the same target, which
    `show_config` names.

    Parameters
    ----------
    metrics : iterable of str or function, optional
        The Minkowski, matrix, cosine and correlation metrics share one set of kernels, which is
        always compiled. Every other has its own, so list those that you use.
    sparse : bool, default=False
        Whether to compile the kernels for sparse rows too.
    filters : bool, default=False
        Whether to compile those for an index that is filtered or has had rows removed, which
        also serve `groups` and `condense`.

    Examples
    --------
    >>> import fastproto as fp
    >>> fp.warm_up()
    """
    metrics = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics
    definitions = [definition_of(metric, {}) for metric in metrics]
    groups = [each.kernel_group or each.name for each in definitions]
    groups += ["sparse"] * bool(sparse) + ["filters"] * bool(filters)
    compile_missing(kernel_list.within_groups(groups), threads.count_workers(None))


def show_config() -> None:
    """Print what a bug report needs: versions, the processor, threads and the cache.

    Examples
    --------
    >>> import fastproto as fp
    >>> fp.show_config()  # doctest: +ELLIPSIS
    fastproto ...
    """
    threads.start()  # Numba picks its threading layer only now.
    native = {
        "int16": target.TARGET.has_int16_dots,
        "int8": target.TARGET.has_int8_dots,
        "matrix": target.TARGET.has_matrix_unit,
        "narrow": target.TARGET.has_narrow_dots,
    }
    facts = {
        "fastproto": importlib.import_module("fastproto").__version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in _PACKAGES},
        "system": platform.platform(),
        "processor": binding.get_host_cpu_name(),
        "target": f"{target.NAME} (it can run {', '.join(target.RUNNABLE)})",
        "vectors": f"{target.VECTOR_BITS} bits, tiles of {target.TILE_ROWS} x {target.PANEL}",
        "dot products": ", ".join(name for name, has in native.items() if has) or "portable only",
        "threads": f"{threads.count_workers(None)} ({numba.threading_layer()})",
        "precompiled": precompiled.failure() or target.PRECOMPILED_FOLDER or "none",
        "cache": ", ".join(map(str, cache.folders())),
    }
    print("\n".join(f"{name:<14}{value}" for name, value in facts.items()))
