"""The names that `metric` accepts. `fastproto.nearest` defines each one.

Examples
--------
>>> from fastproto.metrics import METRICS
>>> "cosine" in METRICS
True
"""

from fastproto._metrics import catalogue as _catalogue
from fastproto.exceptions import DegenerateEstimate

__all__ = ["METRICS", "DegenerateEstimate"]

METRICS = tuple(_catalogue.DEFINITIONS)
"""Every name that `metric` accepts."""
