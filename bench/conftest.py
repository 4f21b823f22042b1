from collections.abc import Callable
from typing import Any

import fair
import pytest
from timing import OURS, Allowance, ByDotProduct, SpeedTarget, markdown

from fastproto._jit.target import TARGET

_ROWS: list[list[str]] = []
_NOTES: set[str] = set()


def _record(
    name: str,
    target: SpeedTarget,
    seconds: dict[str, float],
    engine: str,
    notes: list[str],
) -> None:
    ours = seconds.pop(OURS)
    _NOTES.update(notes)
    if isinstance(target, ByDotProduct):
        target = target.with_it if TARGET.has_int8_dots else target.without_it
    if seconds:
        rival = min(seconds, key=seconds.__getitem__)
        ratio = seconds[rival] / ours
        if isinstance(target, Allowance):
            aim = target.words + " (missed)" * (ours > target.seconds(seconds[rival]))
        else:
            aim = "" if target is None else f"{round(target, 2):g}" + " (missed)" * (ratio < target)
        _ROWS.append(
            [name, engine, f"{ours:.3g} s", f"{rival} {seconds[rival]:.3g} s", f"{ratio:,.2f}", aim]
        )


@pytest.fixture
def report() -> Callable[..., None]:
    return _record


def pytest_configure(config: Any) -> None:
    config.addinivalue_line("filterwarnings", "ignore")  # The peers' warnings are not ours.
    config.option.reportchars += "s"


def pytest_terminal_summary(terminalreporter: Any) -> None:
    table = markdown(["workload", "engine", OURS, "fastest rival", "ratio", "target"], _ROWS)
    terminalreporter.write_line("\n".join(["", table, "", *fair.blas_kernels(), *sorted(_NOTES)]))
