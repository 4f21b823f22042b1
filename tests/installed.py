"""Fails if the README's examples or `fastproto.neighbors` compile anything.

Run it as `python -I tests/installed.py`. It is for an installed package, so `make test-install`
and `make test-wheel` run it, not pytest.
"""

import os
import re
import tempfile
from pathlib import Path

import numpy as np


def use_the_neighbors_module(fp):
    random = np.random.default_rng(0)
    for count, dtype in (60, np.float64), (6000, np.float32):
        X, y = random.normal(size=(count, 5)).astype(dtype), np.arange(count) % 3
        fp.LocalOutlierFactor().fit_predict(X)
        fp.NearestCentroid("manhattan", priors="empirical").fit(X, y).predict(X)
        fp.NearestCentroid().fit(X, y).predict(X)
        fp.KDTree(X).query(X, 3), fp.BallTree(X).two_point_correlation(X, [0.1, 0.5])
        for bandwidth in 0.01, 1:
            fp.KernelDensity(bandwidth=bandwidth).fit(X).score(X)
        for batch_size in None, 50:
            fp.NeighborhoodComponentsAnalysis(max_iter=1, batch_size=batch_size).fit_transform(X, y)
        fp.KNNImputer().fit_transform(np.where(X > 1, np.nan, X))
        fp.k_centers(X, 50)


if __name__ == "__main__":
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NUMBA_CACHE_DIR"] = cache
        from numba.core import event

        import fastproto

        assert "site-packages" in fastproto.__file__, "This is not an installed package."
        fastproto.show_config()
        with event.install_recorder("numba:compile") as compiled:
            exec("\n".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)), {})
            use_the_neighbors_module(fastproto)
        cached = [path.name for path in Path(cache).rglob("*.kernel")]
    assert not (cached or compiled.buffer), f"The examples compiled {cached}."
    print("The README's examples and the neighbors module ran, and compiled nothing.")
