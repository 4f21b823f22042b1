"""What a new user waits for, beside an earlier commit: `python bench/first_run.py COMMIT`.

Each tree is installed with pip into a new environment outside the checkout, and each workload is
timed in a new process. Add `--tests` to time `make test` in both trees, from cold caches.
"""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fair  # noqa: F401
import numpy as np
from against_commit import checkout_of
from datasets import real
from timing import markdown

ROOT = Path(__file__).parents[1]
_LOAD_MNIST = "import numpy as np, time\nX, y, queries = np.load('../mnist.npz').values()\n"
_TIMED = "start = time.perf_counter()\n{}\nprint(time.perf_counter() - start)"
KNN = _LOAD_MNIST + "from fastproto import KNeighborsClassifier\n"
KNN += _TIMED.format("KNeighborsClassifier().fit(X, y).predict(queries)")
FAISS = _LOAD_MNIST + "import faiss\n"
FAISS += _TIMED.format("faiss.knn(queries.astype('f4'), X.astype('f4'), 5)")
SAVE = """
import pickle, numpy as np
from {library}.neighbors import KNeighborsClassifier
X = np.random.default_rng(0).random((10_000, 32))
pickle.dump((KNeighborsClassifier().fit(X, X[:, 0] > 0.5), X[:1]), open("model.pickle", "wb"))
"""
OPEN = "import pickle\nmodel, row = pickle.load(open('model.pickle', 'rb'))\nmodel.predict(row)"


def _seconds(*command: Any, **options: Any) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
    return time.perf_counter() - start


class Environment:
    """A tree, installed. Programs run in an empty folder, so they import the installed package."""

    def __init__(self, tree: Path) -> None:
        self.tree = tree
        self.home = tree.with_name(f"{tree.name}-home")
        self.python = self.home / "venv" / "bin" / "python"
        self.cache = self.home / "cache"
        subprocess.run([sys.executable, "-m", "venv", self.home / "venv"], check=True)
        self.install_seconds = _seconds(self.python, "-m", "pip", "install", "--quiet", tree)

    def _options(self) -> dict[str, Any]:
        return {"cwd": self.home, "env": os.environ | {"NUMBA_CACHE_DIR": str(self.cache)}}

    def forget_compiled_code(self) -> "Environment":
        shutil.rmtree(self.cache, ignore_errors=True)
        return self

    def remove_precompiled_code(self) -> None:
        (folder,) = self.home.glob("venv/lib/*/site-packages/fastproto/_precompiled")
        shutil.rmtree(folder)

    def process_seconds(self, code: str, rounds: int = 1) -> float:
        times = [_seconds(self.python, "-c", code, **self._options()) for _ in range(rounds)]
        return statistics.median(times)

    def printed_seconds(self, code: str, python: Any = None) -> float:
        return float(
            subprocess.check_output([python or self.python, "-c", code], **self._options())
        )

    @property
    def compiled(self) -> str:
        return f"{len([*self.cache.rglob('*.kernel')])} kernels compiled"


def _pair(now: float, other: float, name: str = "before") -> str:
    return f"{now:.2f} s, {name} {other:.2f} s: {now / other:.2f} times"


def _without_compiled_code(environment: Environment, readme: str) -> list[float]:
    first = environment.forget_compiled_code().process_seconds(readme)
    return [
        first - environment.process_seconds(readme),
        environment.forget_compiled_code().printed_seconds(KNN),
        environment.forget_compiled_code().process_seconds("import fastproto; fastproto.warm_up()"),
    ]


def rows(before: Environment, now: Environment) -> Iterator[tuple[str, str, str]]:
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    readme = "\n".join(examples)
    extra = now.install_seconds - before.install_seconds
    yield (
        "`pip install .`",
        f"{now.install_seconds:.0f} s, which is {extra:.0f} s more",
        "120 s more",
    )

    first, second = now.process_seconds(readme), now.process_seconds(readme)
    result = f"{_pair(first, second, 'second run')}; {now.compiled}"
    yield "the README's examples, first run", result, "1.3 times; none"
    ours, theirs = now.printed_seconds(KNN), now.printed_seconds(FAISS, sys.executable)
    result = f"{ours:.2f} s, FAISS {theirs:.2f} s: {theirs / ours:.1f}x; {now.compiled}"
    yield "the first kNN on MNIST", result, "5x; none"

    opening = []
    for library in ("fastproto", "sklearn"):
        now.process_seconds(SAVE.format(library=library))
        opening.append(now.process_seconds(OPEN, rounds=7))
    yield "open a saved kNN, and predict one row", _pair(*opening, "scikit-learn"), "1.4 times"

    now.remove_precompiled_code()
    names = "compiling for the README's examples", "the first kNN on MNIST", "`warm_up()`"
    times = (_without_compiled_code(each, readme) for each in (now, before))
    for name, *pair, target in zip(names, *times, (0.5, 0.5, 0.33), strict=True):
        yield f"with no compiled code: {name}", _pair(*pair), f"{target} times"

    if "--tests" in sys.argv:
        for each in (now, before):
            _seconds("make", ".venv/has-test", cwd=each.tree)
        pair = [_seconds("make", "test", cwd=each.tree) for each in (now, before)]
        yield "`make test`, from a cold cache", _pair(*pair), "0.56 times"


def _copy_checkout(folder: Path) -> Path:
    listing = "git", "ls-files", "--cached", "--others", "--exclude-standard"
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, checkout_of(sys.argv[1]) as before:
        folder = Path(temporary)
        mnist = real("mnist")
        np.savez(folder / "mnist.npz", mnist.X, mnist.y, mnist.queries)
        # So that neither side pays for the downloads, which pip keeps.
        _seconds(sys.executable, "-m", "pip", "download", "-q", "-d", folder, before)
        sides = Environment(before), Environment(_copy_checkout(folder / "now"))
        print(markdown(["in a new process", "result", "target"], rows(*sides)))
