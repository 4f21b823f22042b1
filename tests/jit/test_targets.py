"""The kernels' tests again, compiled for other processors and tile shapes."""

import re
import sys

import pytest
from support import ROOT, run_code, run_python, tile_assembly

from fastproto._jit.target import FEATURES, TARGET, Target

SEARCH_TESTS = ("search/test_search.py", "search/test_bounds.py")
KERNEL_TESTS = (
    *SEARCH_TESTS,
    "search/test_clusters.py",
    "search/test_counting.py::test_a_pair_is_counted_at_its_own_distance_and_no_less",
    "search/test_counting.py::test_hidden_rows_and_padding_are_not_counted",
    "search/test_fused.py",
    "search/test_class_weighted.py",
    "search/test_products.py",
    "search/test_repeats.py",
    "search/test_bits.py",
    "search/test_terms.py::test_each_tile_against_the_oracle",
    "search/test_radius.py::test_queries_that_find_no_room_are_searched_again[direct-700]",
    "metrics/test_definitions.py::test_every_distance",
    "index/test_filters.py",
    "index/test_halves.py",
    "dense/test_pairwise.py",
    "sparse_rows/test_sparse_search.py",
    "estimators/moments/test_covariance.py",
    "estimators/neighbors/test_med.py",
    "estimators/held_out/test_groups.py::test_no_refit_is_needed_for_small_groups_of_plain_data",
    "estimators/prototypes/test_prototype.py::test_a_weight_is_a_number_of_copies",
    "estimators/prototypes/test_matrices.py::test_a_batchs_criterion_against_the_oracle",
    "estimators/prototypes/test_matrices.py::test_the_gradient_against_finite_differences",
    "estimators/neighbors/test_local_hull.py::test_against_the_oracle",
)
HASWELL = "+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt,+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+lzcnt"
HASWELL_TARGET = Target(256, 16, True, True, has_int8_dots=False)
TARGETS = {
    "generic": {"NUMBA_CPU_NAME": "generic"},
    "haswell": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": HASWELL},
    # The widest tiles have the most padding, and so the most ways to overrun an array.
    "512-bit tiles, bounds checked": {"FASTPROTO_VECTOR_BITS": 512, "NUMBA_BOUNDSCHECK": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_target(target):
    if target == "haswell" and "avx2" not in FEATURES:
        pytest.skip("this processor cannot run Haswell code")
    if target == "haswell" and TARGET == HASWELL_TARGET:
        pytest.skip("every other test has these tiles already")
    # The Haswell run is for the integer tiles, which only searches use.
    names = SEARCH_TESTS if target == "haswell" else KERNEL_TESTS
    files = (ROOT / "tests" / name for name in names)
    options = "-qx", "-p", "no:cacheprovider", "--hypothesis-profile", "brief"
    output = run_python("-m", "pytest", *options, *files, **TARGETS[target])
    assert " passed" in output


def test_the_haswell_run_has_the_instructions_of_a_haswell():
    features = HASWELL.replace("+", "").split(",")
    assert Target.of("x86_64", features) == HASWELL_TARGET


@pytest.mark.skipif("sse2" not in FEATURES, reason="needs LLVM's x86 back end")
@pytest.mark.parametrize(("name", "register"), [("icelake", "zmm"), ("avx2-vnni", "ymm")])
@pytest.mark.parametrize(
    ("operation", "instruction"), [("INT8", "vpdpbusd"), ("INT16", "vpdpwssd")]
)
def test_the_integer_tiles_compile_to_vnni_without_spills(name, register, operation, instruction):
    assembly = tile_assembly(f"{operation}_PRODUCTS", FASTPROTO_TARGET=name)
    blocks = re.split(r"\n\.LBB|\n\tj\w+\t", assembly)
    loops = [
        block for block in blocks if len(re.findall(f"{instruction}.*{register}", block)) >= 12
    ]
    assert loops
    assert not any("(%rsp)" in loop for loop in loops)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked for the matrix unit")
def test_a_process_that_is_refused_the_matrix_unit_does_without():
    """Linux refuses it if some thread's signal stack has no room for its registers."""
    code = """
        import ctypes, struct
        stack = ctypes.create_string_buffer(8192)
        description = struct.pack("PiN", ctypes.addressof(stack), 0, len(stack))
        assert ctypes.CDLL(None).sigaltstack(description, None) == 0
        import numpy as np, fastproto as fp
        from fastproto._jit.target import TARGET
        rows = np.random.default_rng(0).random((500, 70))
        with fp.use_engine("matrix"), fp.record_plans() as plans:
            found = fp.nearest(rows[:40], rows).indices.ravel().tolist()
        print(TARGET.has_matrix_unit, plans[0].engine, found == list(range(40)))
    """
    assert run_code(code).split() == ["False", "matrix", "True"]
