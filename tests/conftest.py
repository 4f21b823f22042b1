import functools
import os

# Test processes share the cores, and OpenMP threads that spin as they wait would starve the others.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from support import NORM_ENGINES, only_engine

import fastproto as fp
from fastproto._jit import kernel_list, tuning
from fastproto._jit.parallel import Kernel
from fastproto._jit.signatures import as_text, type_of

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=30,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("brief", settings.get_profile("quick"), max_examples=10)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=3000)
settings.load_profile("quick")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=NORM_ENGINES)
def engine(request):
    """Forces each engine in turn, and fails unless it alone made every search of the test."""
    if request.param == "clusters":  # Another engine makes any furthest search.
        if "furthest" in request.node.callspec.id:
            pytest.skip("Its bound serves only nearest searches.")
        with fp.use_engine("clusters"), tuning.override(gives_up=False), fp.record_plans() as plans:
            yield request.param
        assert "clusters" in {plan.engine for plan in plans}
        return
    with only_engine(request.param):
        yield request.param


@pytest.fixture
def small_blocks():
    """Blocks so small that a few hundred rows cross every kind of boundary."""
    with tuning.override(
        stream_bytes=2000,
        chunk_bytes=6000,
        shard_bytes=12000,
        kept_shard_bytes=12000,
        buffer_bytes=20000,
        panel_bytes=1000,
        block_rows=16,
        task_seconds=1e-9,
        fused_seconds=0,
        kept_fused_seconds=0,
    ):
        yield


@pytest.fixture
def little_memory(monkeypatch):
    """No large mapped file fits in memory, so models leave its rows on disk."""
    monkeypatch.setattr("fastproto._data.files.memory_limit_below", lambda n_bytes: 1)


@pytest.fixture
def only_listed_kernels(monkeypatch):
    """Fails if the test launches a kernel with a signature that kernels.toml lacks."""

    def spy(kernel, n_tasks, workers, *arguments):
        signature = type_of(arguments)
        if kernel_list.Listed(kernel.name.removeprefix("fastproto."), signature) not in listed:
            unlisted.add(f"{kernel.name}: {as_text(signature)}")
        return launch(kernel, n_tasks, workers, *arguments)

    listed, unlisted, launch = _listed(), set(), Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", spy)
    yield unlisted
    assert not unlisted, "Add these to fastproto/_jit/kernels.toml."


@functools.cache
def _listed():
    return set(kernel_list.everything())
