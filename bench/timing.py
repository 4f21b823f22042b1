"""One way of timing, for us and for the peers: the best of a few rounds."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

OURS = "fastproto"
IDLE_SECONDS = 0.12  # After a call, a library's idle threads spin for about this long.
_FAR_BEHIND = 1.5


class Allowance(NamedTuple):
    """A target that is not a ratio."""

    words: str
    seconds: Callable[[float], float]  # The most that we may take, given the rival's time.


class ByDotProduct(NamedTuple):
    """A ratio that depends on whether the processor has an 8-bit dot product."""

    with_it: float
    without_it: float


SpeedTarget = float | Allowance | ByDotProduct | None


def rounds_for(seconds: float, budget: float = 8.0) -> int:
    """Seven at most, or as many as fill a fiftieth of a second: a short call takes many to warm."""
    return max(2, min(7, int(budget / seconds)), int(0.02 / seconds))


def best_seconds(
    call: Callable[[], Any], *, rounds: int | None = None, budget: float = 8.0
) -> float:
    """The best of `rounds`, or of as many as fit the budget but at least two."""
    best, done = math.inf, 0
    while not done or done < (rounds or rounds_for(best, budget)):
        start = time.perf_counter()
        answer = call()
        best, done = min(best, time.perf_counter() - start), done + 1
        del answer  # Freeing it is not timed.
    return best


def peer_seconds(
    call: Callable[[], Any],
    check: Callable[[Any], bool] | None = None,
    *,
    to_beat: float = math.inf,
    budget: float = 3.0,
    long_seconds: float = 5.0,
) -> float:
    """`best_seconds`, after one call that warms the peer up and has its answer checked.

    If that call alone takes `long_seconds` and is far behind another peer, it is not repeated.
    """
    start = time.perf_counter()
    answer = call()
    warming = time.perf_counter() - start
    if check and not check(answer):
        raise AssertionError(f"{call} gave a different answer")
    del answer
    if warming > max(long_seconds, _FAR_BEHIND * to_beat):
        return warming
    return best_seconds(call, budget=budget)


def in_turns(ours: Callable[[], Any], theirs: Callable[[], Any], turns: int) -> list[float]:
    """The best time of each, over rounds that alternate, since a shared machine's speed drifts."""
    best = [math.inf, math.inf]
    for _ in range(turns):
        for side, call in enumerate((ours, theirs)):
            time.sleep(IDLE_SECONDS)
            best[side] = min(best[side], best_seconds(call, budget=0.1))
    return best


def markdown(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    header = list(header)
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
