"""A screen: how rows become codes, what a tile does with them, and how wrong that can be."""

import math
from typing import NamedTuple

from fastproto._dense.norms import SQUARED, Norm
from fastproto._jit.memory import Array
from fastproto._search.quantize.bounds import Bound
from fastproto._search.quantize.operations import Operation
from fastproto._search.quantize.quantizer import Quantizer

# Twice float32's unit roundoff, which leaves room for the float64 steps. The docs call it U.
ROUNDOFF = 2.0**-23
# In code units, more than any one feature loses to underflow.
UNDERFLOW = 2.0**-60


class Screen(NamedTuple):
    operation: Operation
    quantizer: Quantizer
    bound: Bound
    p: float
    # The columns in a code's prefix, if it has one. tiles.py says what that is. Only 8-bit codes
    # that are never drawn in can have one.
    prefix_width: int = 0

    @property
    def rest_step(self) -> int:
        """The step that holds the second bias, or 0 if codes have no prefixes."""
        return 1 + self.operation.steps(self.prefix_width) if self.prefix_width else 0

    def covers(self, error_scales: Array) -> bool:
        """Whether all these rows lay within the codes' range, and so lost only their rounding."""
        if not self.bound.integer:
            return bool(error_scales.max() < math.inf)
        rounding = 0.51 * len(self.quantizer.gain) ** (1 / self.p)
        return bool(error_scales.max() < rounding)

    def bound_for(self, error_scales: Array) -> Bound:
        """The bound against prototypes with these error scales.

        A float32 bound holds for any prototypes. An integer one must allow for their residuals.
        """
        if not self.bound.integer:
            return self.bound
        slack = self.bound.code_slack + self.bound.code_growth * float(error_scales.max())
        return self.bound._replace(code_slack=slack)


def underflow_slack(norm: Norm, scale: float) -> float:
    """What underflow can cost a distance, in code units."""
    # Squares below 1e-300 may round to equal values, which must then go by index.
    return len(norm.scale) * (UNDERFLOW + (scale * 1e-150 if norm.report == SQUARED else 0.0))
