import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from support import NORM_ENGINES, only_engine

from fastproto._jit import tuning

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
