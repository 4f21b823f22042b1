"""The names that `metric` accepts. `fastproto.nearest` defines each one.

Examples
--------
>>> from fastproto.metrics import METRICS
>>> "cosine" in METRICS
True
"""

from fastproto._metrics import catalogue as _catalogue

# These are not part of the API. They stay importable from here for programs that found them.
from fastproto._metrics.catalogue import estimated_detail as estimated_detail
from fastproto._metrics.catalogue import estimator_params as estimator_params
from fastproto._metrics.catalogue import resolve as resolve
from fastproto._metrics.mapped import CENTRE_ROWS as CENTRE_ROWS
from fastproto._metrics.minkowski import check_p as check_p
from fastproto.exceptions import DegenerateEstimate

__all__ = ["METRICS", "DegenerateEstimate"]

METRICS = tuple(_catalogue.DEFINITIONS)
"""Every name that `metric` accepts."""
