"""Mixed tables, pipelines and HDF5 files.

Run as a script, it prints the balanced accuracy on the credit table, and a search's peak memory.
"""

import atexit
import functools
import shutil
import tempfile
import tracemalloc
from typing import Any

import fair  # noqa: F401
import numpy as np
from contest import Contest, Workloads, close, exact
from datasets import blobs, frame, real
from sklearn import neighbors
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, RepeatedStratifiedKFold, cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from timing import markdown

import fastproto as fp

_PEER_QUERIES = 40


def gower_search() -> Contest:
    table = frame("flights").sample(302_000, random_state=0)
    rows, queries = table[:300_000], table[300_000:]

    def by_peer() -> Any:
        """It is quickest on one float array, so text and dates are made numbers first."""
        import gower

        is_text = [kind.kind not in "iufM" for kind in table.dtypes]
        columns = zip(table.items(), is_text, strict=True)
        cells = np.column_stack(
            [
                each.factorize()[0] if text else each.to_numpy().astype(float)
                for (_, each), text in columns
            ]
        )
        found = gower.gower_matrix(cells[-_PEER_QUERIES:], cells[:300_000], cat_features=is_text)
        indices = np.argpartition(found, 10)[:, :10]
        return np.take_along_axis(found, indices, axis=1), indices

    def agrees(_: Any, theirs: Any) -> bool:
        """The peer gives NaN for any row with a gap, so only its other distances are compared."""
        distances, indices = theirs
        matrix = fp.pairwise_distances(queries[-_PEER_QUERIES:], rows, "gower")
        is_known = ~np.isnan(distances)
        ours = np.take_along_axis(matrix, indices, axis=1)
        return is_known.mean() > 0.5 and close(ours[is_known], distances[is_known])

    expected = np.sort(fp.pairwise_distances(queries[:20], rows, "gower"))[:, :10]
    return Contest(
        lambda: fp.nearest(queries, rows, 10, metric="gower").distances,
        {"gower": by_peer},
        lambda found: exact(found, expected),
        agrees,
        rivals_share=_PEER_QUERIES / len(queries),
    )


def pipeline_grid() -> Contest:
    X, y, *_ = real("letter")
    grid = {"knn__n_neighbors": range(1, 26), "knn__weights": ["uniform", "distance"]}

    def scaled(knn: Any) -> Pipeline:
        return Pipeline([("scale", StandardScaler()), ("knn", knn)])

    ours = fp.LeaveOneOutSearch(scaled(fp.KNeighborsClassifier()), grid)
    theirs = GridSearchCV(scaled(neighbors.KNeighborsClassifier()), grid, cv=10, n_jobs=-1)
    return Contest(
        lambda: ours.fit(X, y).best_score_,
        {"GridSearchCV, 10 folds": lambda: theirs.fit(X, y).best_score_},
        lambda score: score > 0.93,
        lambda score, other: abs(score - other) < 0.01,
    )


@functools.cache
def _files() -> tuple[Any, Any, Any]:
    """The same 2 GB of rows as an HDF5 dataset and as a memory map, and some queries."""
    import h5py

    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    data = blobs(4_000_000, 1_000, 128)
    np.save(f"{folder}/rows.npy", data.X)
    dataset = h5py.File(f"{folder}/rows.h5", "w").create_dataset("rows", data=data.X)
    return dataset, np.load(f"{folder}/rows.npy", mmap_mode="r"), data.queries.copy()


def hdf5_search() -> Contest:
    dataset, mapped, queries = _files()
    expected = fp.nearest(queries, mapped, 10).indices
    return Contest(
        lambda: fp.nearest(queries, dataset, 10).indices,
        {"ours on a memory map": lambda: fp.nearest(queries, mapped, 10).indices},
        lambda found: np.array_equal(found, expected),
    )


REAL_TABLES: Workloads = {
    "gower, flights 300,000 x 2,000": (50, gower_search),
    "a grid of 25 k x 2 weights over a scaler and kNN, Letter": (30, pipeline_grid),
    "a 2 GB HDF5 file, 4,000,000 x 1,000 x 128": (1 / 2, hdf5_search),
}


def credit() -> str:
    """Each search tunes itself within the training part of each outer fold."""
    X = frame("credit")
    y = X.pop("Status")
    columns = make_column_transformer(
        (
            make_pipeline(SimpleImputer(), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    rows = []
    for name, steps, metric in (
        ('`metric="gower"`', [], "gower"),
        ("One-hot pipeline", [columns], "l2"),
    ):
        scores = []
        for class_weight in None, "balanced":
            knn = fp.KNeighborsClassifier(metric=metric, class_weight=class_weight)
            key = "kneighborsclassifier__n_neighbors" if steps else "n_neighbors"
            model = make_pipeline(*steps, knn) if steps else knn
            search = fp.LeaveOneOutSearch(model, {key: range(1, 100, 2)}, "balanced_accuracy")
            folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=3, random_state=0)
            each = 100 * cross_val_score(search, X, y, scoring="balanced_accuracy", cv=folds)
            scores.append(f"{each.mean():.1f} ± {each.std():.1f}")
        rows.append([name, *scores])
    return markdown(["balanced accuracy, %", "plain vote", '`class_weight="balanced"`'], rows)


if __name__ == "__main__":
    print(credit())
    dataset, _, queries = _files()
    tracemalloc.start()
    fp.nearest(queries, dataset, 10)
    print(f"A search of the HDF5 file peaks at {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB.")
