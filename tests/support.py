"""Data, metrics and processes that several test files use."""

import contextlib
import contextvars
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import fastproto as fp
from fastproto._jit import tuning
from fastproto._jit.target import Target
from fastproto.classifiers.med import PROTOTYPES

ROOT = Path(__file__).parents[1]

METRICS = (
    *("euclidean", "sqeuclidean", "manhattan", "chebyshev", "cosine", "seuclidean", "mahalanobis"),
    *("p=0.5", "p=1.5", "p=3", "p=4", "p=40", "p=1,w", "p=3,w", "p=inf,w", "W vector", "W matrix"),
)


_EUCLIDEAN = tuple(m for m in METRICS if m[:2] != "p=" and m not in ("manhattan", "chebyshev"))
NORM_ENGINES = tuple(name for name in fp.ENGINES if name not in ("bits", "terms", "inverted"))
# The metrics that each of those must serve.
SERVED = dict.fromkeys(NORM_ENGINES, METRICS) | {
    "stream": _EUCLIDEAN,
    "int16": _EUCLIDEAN,
    "int8": _EUCLIDEAN,
    "matrix": _EUCLIDEAN,
    "narrow": (*_EUCLIDEAN, "manhattan", "chebyshev", "p=1,w", "p=inf,w"),
    "projection": _EUCLIDEAN,
    "clusters": _EUCLIDEAN,
}

STREAM_VARIANTS = ("QueryMajor", "SingleQuery", "QueryPerLane")

# Processors to plan for. Any host can run the plans, in portable code if need be.
PROCESSORS = {
    "SSE2": Target.of("x86_64", []),
    "AVX2": Target.of("x86_64", ["ssse3", "avx2"]),
    "AVX-512": Target.of("x86_64", ["ssse3", "avx2", "avx512bw"]),
    "AVX-512 VNNI": Target.of("x86_64", ["ssse3", "avx2", "avx512bw", "avx512vnni"]),
    "AMX": Target.of("x86_64", ["ssse3", "avx2", "avx512bw", "avx512vnni", "amx-int8"]),
    "Neon": Target.of("aarch64", ["neon"]),
    "Neon with sdot": Target.of("aarch64", ["neon", "dotprod"]),
}


def engines_with(metrics):
    """Every (engine, metric) among these that must work, to parametrize a test by."""
    return [(name, metric) for name in NORM_ENGINES for metric in metrics if metric in SERVED[name]]


@contextlib.contextmanager
def only_engine(name):
    """Force an engine, make it see every query through, and check that no other one ran."""
    with fp.use_engine(name), tuning.override(gives_up=False), fp.record_plans() as plans:
        yield plans
    assert {plan.engine for plan in plans} == {name}


def directly(call, *arguments, **options):
    """The result from the engine with no screen, unseen by any `only_engine` around this call."""

    def forced():
        with only_engine("direct"):
            return call(*arguments, **options)

    return contextvars.Context().run(forced)


def metric_options(name, width):
    random = np.random.default_rng(width)
    vector = random.uniform(0.2, 3, width)
    if name.startswith("p="):
        p, _, weighted = name[2:].partition(",")
        vector[1::3] = 0
        return {"metric": "minkowski", "p": float(p)} | ({"w": vector} if weighted else {})
    if name == "mahalanobis":
        matrix = random.normal(size=(width + 1, width))
        return {"metric": name, "VI": matrix.T @ matrix + np.eye(width)}
    if name == "W matrix":
        return {"metric": "weighted", "W": random.normal(size=(width // 2 + 1, width))}
    return {
        "seuclidean": {"metric": name, "V": vector},
        "W vector": {"metric": "weighted", "W": vector - 1},
    }.get(name, {"metric": name})


def estimator_options(name, width):
    params = metric_options(name, width)
    return {"metric": params.pop("metric"), "metric_params": params}


def planned(call, *arguments, **options):
    """The plans of a search, whose result must be that of the engine with no screen."""
    with fp.record_plans() as plans:
        found = call(*arguments, **options)
    assert_same(found, directly(call, *arguments, **options))
    return plans


def blobs(rng, count=60, width=3, classes=3, apart=1.0):
    y = rng.permutation(np.arange(count) % classes)
    return rng.normal(size=(count, width)) + apart * rng.normal(size=(classes, width))[y], y


def column(*values):
    return np.array(values, np.float64)[:, None]


def finite_differences(function, at):
    steps = 1e-6 * np.eye(at.size).reshape(-1, *at.shape)
    return np.reshape([(function(at + h) - function(at - h)) / 2e-6 for h in steps], at.shape)


def assert_same(first, second):
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(a, b)


def as_lists(found):
    """A radius search's result, in the oracle's form."""
    distances, indices, offsets = found
    return [[each.tolist() for each in np.split(a, offsets[1:-1])] for a in (distances, indices)]


def run_python(*arguments, **environment):
    """The output of a new interpreter, which must succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {key: str(value) for key, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


def run_code(code, *arguments, **environment):
    return run_python("-c", textwrap.dedent(code), *arguments, **environment)


def classifiers():
    return [
        *map(fp.MEDClassifier, PROTOTYPES),
        fp.KNeighborsClassifier(),
        fp.LocalHullClassifier(4),
        *map(fp.MICDClassifier, ("full", "diagonal")),
        *map(fp.GaussianClassifier, ("full", "pooled")),
        *(fp.CDWClassifier(prototypes, max_iter=5) for prototypes in ("all", "mean", 2)),
    ]


def composite_classifiers():
    """Those that hold rows out as they are fitted, and so have no plain leave-one-out."""
    return [
        fp.PrototypeClassifier(max_iter=2),
        fp.PrototypeClassifier(rank=2, shrinkage=1),
        fp.CalibratedClassifier(fp.MEDClassifier()),
        fp.LeaveOneOutSearch(fp.KNeighborsClassifier(), {"n_neighbors": [1, 3]}),
    ]


def tile_assembly(operation, **environment):
    """The machine code of one operation's sweep, as text."""
    code = f"""
        from fastproto._jit import machine_code
        from fastproto._search.quantize import operations, tiles
        module = tiles._sweep_module(operations.{operation}, "sweep")
        print(machine_code.optimized(module, "sweep").emit_assembly(module))
    """
    return run_code(code, **environment)
