"""Each workload's answers are checked, then timed. conftest.py prints the ratios."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import pytest
from datasets import Unavailable
from peers import DoesNotApply
from timing import OURS, best_seconds, peer_seconds, rounds_for
from workloads import WORKLOADS

import fastproto as fp


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(benchmark: Any, name: str, report: Callable[..., None]) -> None:
    target, make = WORKLOADS[name]
    try:
        contest = make()
    except Unavailable as reason:
        pytest.skip(str(reason))
    with fp.record_plans() as plans:
        answer = contest.ours()
    assert contest.is_right(answer)
    seconds, skipped = {}, []
    for rival, call in contest.rivals.items():
        check = contest.agrees and functools.partial(contest.agrees, answer)
        try:
            seconds[rival] = peer_seconds(
                call, check, to_beat=min(seconds.values(), default=math.inf)
            )
        except Unavailable as reason:
            skipped.append(f"{rival} was skipped: {reason}")
        except DoesNotApply:
            continue
    time.sleep(0.3)  # The peers' idle threads spin for a while.
    benchmark.pedantic(contest.ours, rounds=rounds_for(best_seconds(contest.ours, rounds=1)))
    seconds[OURS] = benchmark.stats.stats.min
    benchmark.extra_info.update(seconds)
    report(
        name, target, seconds, plans[-1 if contest.is_kept else 0].engine if plans else "", skipped
    )
