"""What a workload is: our call, its rivals, and a check on each one's answer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import fair  # noqa: F401
import numpy as np
from peers import PEERS
from timing import SpeedTarget

Call = Callable[[], Any]


class Contest(NamedTuple):
    ours: Call
    rivals: dict[str, Call]
    is_right: Callable[[Any], bool]  # For our answer.
    agrees: Callable[[Any, Any], bool] | None = None  # For (ours, a rival's), if they should.
    is_kept: bool = False  # Whether each side is fitted or built once, outside the timing.
    # Slow rivals get this share of the queries, and their time is scaled.
    rivals_share: float = 1.0


# By name: the target, mostly as a ratio, and the contest.
Workloads = dict[str, tuple[SpeedTarget, Callable[[], Contest]]]


def close(ours: Any, theirs: Any) -> bool:
    """Loose, because most peers round to float32 before they subtract."""
    return np.allclose(ours, theirs, rtol=1e-3, atol=1e-3 * np.max(np.abs(ours)))


def mostly_equal(ours: Any, theirs: Any) -> bool:
    return np.mean(np.equal(ours, theirs)) > 0.98


def exact(found: Any, expected: Any) -> bool:
    return np.allclose(found[: len(expected)], expected, rtol=1e-12, atol=0)


def peers(task: str, *arguments: Any) -> dict[str, Call]:
    return {name: partial(call, *arguments) for name, call in PEERS[task].items()}
