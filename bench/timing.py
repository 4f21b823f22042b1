"""One way of timing, for us and for the peers: the best of a few rounds."""

import time
from collections.abc import Callable, Iterable
from typing import Any

OURS = "fastproto"


def rounds_for(seconds: float, budget: float = 8.0) -> int:
    return max(1, min(7, int(budget / seconds)))


def best_seconds(
    call: Callable[[], Any],
    check: Callable[[Any], bool] | None = None,
    *,
    rounds: int | None = None,
    budget: float = 8.0,
) -> float:
    times: list[float] = []
    while not times or len(times) < (rounds or rounds_for(min(times), budget)):
        start = time.perf_counter()
        answer = call()
        times.append(time.perf_counter() - start)
        if check and len(times) == 1 and not check(answer):
            raise AssertionError(f"{call} gave a different answer")
        del answer
    return min(times)


def markdown(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    header = list(header)
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
