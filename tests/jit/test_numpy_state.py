import pytest
from support import run_code


def test_one_blas_thread_limits_a_blas_that_is_loaded_later():
    output = run_code("""
        from threadpoolctl import ThreadpoolController, threadpool_limits
        from fastproto._jit.numpy_state import one_blas_thread

        def thread_counts():
            libraries = ThreadpoolController().select(user_api="blas").info()
            return {each["filepath"]: each["num_threads"] for each in libraries}

        with one_blas_thread():
            loaded_first = thread_counts()
        import scipy.linalg

        with threadpool_limits(2, "blas"), one_blas_thread():
            print(*(count for path, count in thread_counts().items() if path not in loaded_first))
    """)
    if not (counts := output.split()):
        pytest.skip("This SciPy has no BLAS of its own.")
    assert set(counts) == {"1"}
