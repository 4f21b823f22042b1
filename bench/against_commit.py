"""This checkout beside an earlier commit, in one run: `python bench/against_commit.py COMMIT`.

Name sections after the commit to run only those:

bits      every result of bits.py must have the same bits as before
speed     each workload of workloads.py, in alternating rounds
memory    the peak beyond inputs and result

Each side runs in a process of its own, and uses only the public API.
"""

import contextlib
import io
import multiprocessing
import subprocess
import sys
import tempfile
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import fair  # noqa: F401
import numpy as np
from timing import markdown

ROOT = Path(__file__).parents[1]
_ROUND_BUDGET_SECONDS, _MOST_ROUNDS = 4.0, 25
_current: dict[str, Callable[[], Any]] = {}  # In a side's process, the workload being timed.


@contextlib.contextmanager
def checkout_of(commit: str) -> Iterator[Path]:
    """A temporary folder that holds that commit's files."""
    command = ["git", "archive", "--format=zip", commit]
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder) / "before"
        zipfile.ZipFile(io.BytesIO(subprocess.check_output(command, cwd=ROOT))).extractall(tree)
        yield tree


def _enter(tree: Path) -> None:
    sys.path.insert(0, str(tree))
    warnings.simplefilter("ignore")
    import fastproto

    assert Path(fastproto.__file__).is_relative_to(tree)


def _digests() -> dict[str, str]:
    from bits import digests

    return digests()


def _workload_names() -> list[str]:
    from workloads import WORKLOADS

    return list(WORKLOADS)


def _load_workload(name: str | None) -> bool:
    from datasets import Unavailable
    from workloads import WORKLOADS

    _current.clear()
    try:
        _current.update({"call": WORKLOADS[name][1]().ours} if name else {})
        for call in _current.values():
            call()  # So that compiling is not counted.
    except (Unavailable, AttributeError, TypeError, ValueError) as reason:
        # An earlier commit may lack the call, the metric or the kind of input.
        print(f"Skipping {name}: {reason}"[:120], file=sys.stderr)
        return False
    return True


def _time_workload() -> float:
    start = time.perf_counter()
    _current["call"]()
    return time.perf_counter() - start


def _memory() -> dict[str, float]:
    from scaling import peak_megabytes

    return peak_megabytes()


class Sides:
    """The earlier commit and this checkout. Only one of them works at a time."""

    def __init__(self, earlier: Path) -> None:
        self.trees, context = (earlier, ROOT), multiprocessing.get_context("spawn")
        self.processes = [ProcessPoolExecutor(1, context, _enter, (tree,)) for tree in self.trees]

    def each(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return [process.submit(function, *arguments).result() for process in self.processes]


def _compared(header: str, before: dict[str, float], now: dict[str, float]) -> str:
    rows = (
        [name, f"{was:.3g}", f"{now[name]:.3g}", f"{now[name] / was:.2f}"]
        for name, was in before.items()
    )
    return markdown([header, "before", "now", "now over before"], rows)


def bits(sides: Sides) -> str:
    before, now = sides.each(_digests)
    different = [name for name in before if before[name] != now[name]]
    return "\n".join([f"{len(different)} of {len(before)} results differ.", *different])


def speed(sides: Sides) -> str:
    before, now = {}, {}
    for name in sides.each(_workload_names)[0]:
        is_wanted = not _ONLY or any(word in name for word in _ONLY)
        if not (is_wanted and all(sides.each(_load_workload, name))):
            continue
        rounds = [sides.each(_time_workload)]
        count = int(_ROUND_BUDGET_SECONDS / sum(rounds[0]))
        rounds += [sides.each(_time_workload) for _ in range(min(max(2, count), _MOST_ROUNDS))]
        before[name], now[name] = np.min(rounds, axis=0)
    sides.each(_load_workload, None)
    return _compared("seconds", before, now)


def memory(sides: Sides) -> str:
    return _compared("MB", *sides.each(_memory))


SECTIONS = {section.__name__: section for section in (bits, speed, memory)}
# Any other argument picks the workloads that have it in their names.
_ONLY = [word for word in sys.argv[2:] if word not in SECTIONS]

if __name__ == "__main__":
    with checkout_of(sys.argv[1]) as earlier:
        both = Sides(earlier)
        for chosen in [name for name in SECTIONS if name in sys.argv[2:]] or SECTIONS:
            print(SECTIONS[chosen](both), end="\n\n", flush=True)
