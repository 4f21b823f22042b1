"""Each workload's answers are checked, then timed. conftest.py prints the ratios."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import pytest
from datasets import Unavailable
from peers import DoesNotApply
from timing import OURS, best_seconds, in_turns, peer_seconds, rounds_for
from workloads import WORKLOADS

import fastproto as fp

_LONGEST_TURN_SECONDS, _TURNS_SECONDS = 1.5, 4.0
_WARMING_SECONDS = 3.0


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
    if contest.is_kept:  # A kept index builds its best engine only once calls have repaid that.
        stop = time.perf_counter() + _WARMING_SECONDS
        while time.perf_counter() < stop:
            with fp.record_plans() as plans:
                contest.ours()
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
    rival = min(seconds.keys() - {OURS}, key=seconds.__getitem__, default=None)
    if rival and (both := seconds[rival] + seconds[OURS]) < _LONGEST_TURN_SECONDS:
        turns = math.ceil(_TURNS_SECONDS / (2 * both + 0.4))
        ours, theirs = in_turns(contest.ours, contest.rivals[rival], turns)
        seconds[OURS], seconds[rival] = min(seconds[OURS], ours), min(seconds[rival], theirs)
    for rival in seconds.keys() - {OURS}:
        seconds[rival] /= contest.rivals_share
    benchmark.extra_info.update(seconds)
    report(
        name, target, seconds, plans[-1 if contest.is_kept else 0].engine if plans else "", skipped
    )
