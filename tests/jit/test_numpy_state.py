from support import run_code


def test_the_limit_reaches_a_blas_that_is_loaded_after_its_first_use():
    run_code("""
        from threadpoolctl import ThreadpoolController, threadpool_limits
        from fastproto._jit.numpy_state import one_blas_thread

        with one_blas_thread():
            pass
        import scipy.linalg  # Its wheels have a BLAS of their own.

        with threadpool_limits(2, "blas"), one_blas_thread():
            libraries = ThreadpoolController().select(user_api="blas").info()
        assert all(each["num_threads"] == 1 for each in libraries), libraries
    """)
