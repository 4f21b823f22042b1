"""The kernels' tests again, compiled for other processors and tile shapes."""

import pytest
from support import ROOT, run_python

from fastproto._runtime.target import FEATURES

KERNEL_TESTS = ("test_search.py", "test_bounds.py", "test_pairwise.py", "test_covariance.py")
TARGETS = {
    "generic": {"NUMBA_CPU_NAME": "generic"},
    "haswell": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2"},
    "512-bit tiles": {"FASTPROTO_VECTOR_BITS": 512},
}


@pytest.mark.parametrize("target", TARGETS)
def test_target(target):
    if target == "haswell" and "avx2" not in FEATURES:
        pytest.skip("this processor cannot run Haswell code")
    files = (ROOT / "tests" / name for name in KERNEL_TESTS)
    output = run_python("-m", "pytest", "-qx", "-p", "no:cacheprovider", *files, **TARGETS[target])
    assert " passed" in output
