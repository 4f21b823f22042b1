"""Compilation, threads, progress and memory: everything that is not about distances.

The names here are those that nearly every module uses, whether or not it has a kernel.
"""

from fastproto._jit.lazy import cached_property
from fastproto._jit.memory import Array
from fastproto._jit.numpy_state import default_float_errors
from fastproto._jit.run import Run
from fastproto._jit.tuning import COSTS, TUNING

__all__ = ["COSTS", "TUNING", "Array", "Run", "cached_property", "default_float_errors"]
