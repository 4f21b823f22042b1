"""Runs the benchmarks, and writes their tables into bench/results.md, the manual and the README.

python bench/publish.py               everything, which takes about 150 minutes on two cores
python bench/publish.py NAME ...      only these of `MEASUREMENTS`
python bench/publish.py headlines     measure nothing, and redraw the manual's summary

A table goes between the comments `<!-- NAME -->` and `<!-- end -->`.
"""

import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from timing import markdown

ROOT = Path(__file__).parents[1]
RESULTS, MANUAL, README = (
    ROOT / "bench/results.md",
    ROOT / "docs/performance.md",
    ROOT / "README.md",
)
_LAST_RELEASE = "cc89866"

# Each name's arguments to Python, and the page for the first table that it prints.
MEASUREMENTS = {
    "workloads": (["-m", "pytest", "bench", "-q", "--benchmark-quiet"], RESULTS),
    "first_run": (["bench/first_run.py", _LAST_RELEASE], RESULTS),
    "large_searches": (["bench/large_searches.py", "peers"], MANUAL),
    "against_release": (["bench/large_searches.py", "ours", _LAST_RELEASE], RESULTS),
    "growth": (["bench/large_searches.py", "picture"], RESULTS),
    "cliffs": (["bench/cliffs.py"], RESULTS),
    "thread_scaling": (["bench/thread_scaling.py"], RESULTS),
    "scaling": (["bench/scaling.py"], RESULTS),
    "grid": (["bench/grid.py"], RESULTS),
}

# The workloads that the manual shows, with its words for them. The README has those marked True.
HEADLINES = {
    "MNIST, float32": ("The 10 nearest of 60,000 MNIST images, for 10,000 queries", True),
    "blobs 100,000 x 5,000 x 128": ("100,000 rows of 128 features, with little structure", True),
    "embeddings, cosine": ("16,000 sentence embeddings, by cosine", True),
    "uniform 1,000,000 x 100,000 x 8, float64": ("A million rows of 8 features", True),
    "haversine, 1,000,000 x 100,000": ("A million places on the globe", False),
    "words as TF-IDF, 35,000 x 5,000, cosine": ("35,000 texts as sparse TF-IDF", False),
    "gower, flights 300,000 x 2,000": ("A table of 300,000 rows with text and gaps", False),
    "kept 200,000 x 384, 50 times: add 10, remove 10, search 1": (
        "A live index: add, remove and search, 50 times",
        False,
    ),
    "kNN, 1,000 single rows of Letter": ("1,000 kNN predictions, one at a time", False),
    "a grid of 25 k x 2 weights over a scaler and kNN, Letter": (
        "Tuning a scaler and kNN over 50 settings",
        True,
    ),
    "LocalOutlierFactor, 60,000 cells": ("Outlier factors of 60,000 rows", False),
    "KNNImputer, 15,000 x 20, a tenth missing": ("Filling the gaps in 15,000 rows", True),
}
# The rivals whose names in the results are short for a library's, or also say how it was called.
_LIBRARIES = {
    "intelex": "scikit-learn-intelex",
    "intelex tree": "scikit-learn-intelex",
    "scikit-learn tree": "scikit-learn",
    "GridSearchCV, 10 folds": "scikit-learn",
}


def _section(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- {name} -->\n)(.*?)<!-- end -->", re.DOTALL)


def _write(page: Path, name: str, table: str) -> None:
    filled = f"\n{table.strip()}\n\n<!-- end -->"
    text, count = _section(name).subn(lambda _: filled, page.read_text("utf-8"))
    if count != 1:
        raise SystemExit(f"{page} must have one place for {name}.")
    page.write_text(text, "utf-8")


def _rows(name: str) -> list[list[str]]:
    lines = _section(name).findall(RESULTS.read_text("utf-8"))[0].strip().splitlines()
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines[2:]]


def measure(name: str) -> None:
    arguments, page = MEASUREMENTS[name]
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(done.stdout, flush=True)
    done.check_returncode()
    _write(page, name, re.findall(r"(?:^\|.*\n)+", done.stdout, re.MULTILINE)[0])


def _draw(names: list[str], ratios: list[float], rivals: list[str]) -> None:
    figure, ax = plt.subplots(figsize=(9, 4.6), layout="constrained")
    bars = ax.barh(names, [ratio - 1 for ratio in ratios], left=1)
    ax.bar_label(bars, [f" {a:.3g}x {b}" for a, b in zip(ratios, rivals, strict=True)], size=9)
    ax.set(
        xscale="log", xlim=(1, 8 * max(ratios)), xlabel="times as fast as the fastest other library"
    )
    ax.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs/images/speed.png", dpi=90)


def headlines() -> None:
    measured = {row[0]: row for row in _rows("workloads")}
    rows = []
    for workload, (words, _) in HEADLINES.items():
        _, _, ours, rival, ratio, _ = measured[workload]
        name, seconds, _ = rival.rsplit(" ", 2)
        library = _LIBRARIES.get(name, name)
        rounded = float(f"{float(ratio):.2g}")  # The machine's drift is larger than a third digit.
        rows.append([words, ours, library, f"{seconds} s", f"{rounded:g}"])
    header = ["task", "fastproto", "fastest other library", "its time", "times as fast"]
    _write(MANUAL, "headlines", markdown(header, rows))
    chosen = (row for row, (_, is_shown) in zip(rows, HEADLINES.values(), strict=True) if is_shown)
    _write(README, "headlines", markdown(header[::2], (row[::2] for row in chosen)))
    _draw([row[0] for row in rows], [float(row[4]) for row in rows], [row[2] for row in rows])


if __name__ == "__main__":
    for name in sys.argv[1:] or [*MEASUREMENTS]:
        if name != "headlines":
            measure(name)
    headlines()
