import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from support import blobs, classifiers, run_code

import fastproto as fp
from fastproto import plot

AWKWARD = ["$\\nonsense{$", "_hidden", "b"]


@pytest.fixture(autouse=True)
def _no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture
def data(rng):
    X, y = blobs(rng, width=2, apart=3)
    return pd.DataFrame(X, columns=AWKWARD[:2]), np.array(AWKWARD)[y]


def drawn(ax):
    ax.figure.canvas.draw()  # Raises if a label is taken for mathematics.
    return ax


@pytest.mark.parametrize("model", classifiers(), ids=repr)
def test_decision_regions(data, model):
    model = clone(model).fit(*data)
    ax = drawn(plot.decision_regions(model, *data, resolution=30))
    assert [text.get_text() for text in ax.get_legend().get_texts()] == AWKWARD
    assert len(np.unique(ax.images[0].get_array().reshape(-1, 4), axis=0)) == 3
    if hasattr(model, "covariances_"):
        contour = fp.equiprobability_contour(model.means_[2], model.covariances_[2])
        np.testing.assert_allclose(ax.lines[2].get_xydata(), contour.points())


def test_whitening(data):
    before, after = plot.whitening(data[0])
    np.testing.assert_array_equal(drawn(before).collections[0].get_offsets(), data[0])
    white = after.collections[0].get_offsets()
    np.testing.assert_allclose(fp.sample_covariance(white), np.eye(2), atol=1e-12)
    assert len(plot.whitening(data[0], ax=plt.subplots()[1]).collections) == 2
    with pytest.raises(ValueError, match="2 features"):
        plot.whitening(np.eye(3))


def test_leave_one_out_plots(data):
    curve, ax = fp.leave_one_out_curve(fp.KNeighborsClassifier(), *data), plt.subplots()[1]
    assert drawn(plot.loo_curve(curve, ax=ax)) is ax
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), curve.errors)
    result = fp.leave_one_out(fp.MEDClassifier(), *data)
    ax = drawn(plot.confusion(result))
    np.testing.assert_array_equal(ax.images[0].get_array(), result.confusion / 20)
    assert [label.get_text() for label in ax.get_yticklabels()] == AWKWARD


def test_cdw_plots(data):
    model = fp.CDWClassifier("mean").fit(*data)
    errors, marker = drawn(plot.training_history(model)).lines
    np.testing.assert_array_equal(errors.get_ydata(), model.history_["loo_error"])
    assert marker.get_xdata()[0] == model.best_iteration_
    weights = drawn(plot.class_weights(model)).images[0].get_array()
    np.testing.assert_allclose(weights[0] / weights[1], model.sigma_[1] / model.sigma_[0])


def test_prototypes_as_a_heat_map(data):
    model = fp.PrototypeClassifier(7, max_iter=1).fit(*data)
    ax, rows = drawn(plot.prototypes(model)), model.prototypes_
    np.testing.assert_allclose(ax.images[0].get_array(), (rows - rows.mean(0)) / rows.std(0))
    assert [label.get_text() for label in ax.get_yticklabels()] == AWKWARD
    assert [label.get_text() for label in ax.get_xticklabels()] == AWKWARD[:2]
    errors = drawn(plot.training_history(model)).lines[0].get_ydata()
    np.testing.assert_array_equal(errors, model.history_["error"])
    drawn(plot.class_weights(model)), drawn(plot.decision_regions(model, *data))


@pytest.mark.parametrize("shape", [(2, 6), (2, 2, 3)])
def test_prototypes_as_images(rng, shape):
    X = rng.integers(0, 2, (5, 12))
    model = fp.PrototypeClassifier(5).fit(X, [*AWKWARD, "b", "b"])
    mosaic = drawn(plot.prototypes(model, shape)).images[0].get_array()
    height, width = shape[0] + 1, shape[1] + 1
    assert mosaic.shape[:2] == (3 * height, 3 * width)
    last = mosaic[2 * height : -1, 2 * width : -1]
    np.testing.assert_array_equal(last, model.prototypes_[-1].reshape(shape))
    with pytest.raises(ValueError, match="12 features in all"):
        plot.prototypes(model, (3, 3))
    with pytest.raises(TypeError, match="no prototypes_"):
        plot.prototypes(fp.KNeighborsClassifier().fit(X, range(5)))


def test_search_scores(data):
    def weights(distances):
        return 1 / (1 + distances)

    weights.__name__ = AWKWARD[0]
    grid = {"n_neighbors": [9, 1, 3], "weights": ["uniform", weights]}
    search = fp.LeaveOneOutSearch(fp.KNeighborsClassifier(), grid).fit(*data)
    ax, scores = drawn(plot.search_scores(search)), search.cv_results_["mean_test_score"]
    assert ax.lines[1].get_xydata().tolist() == [[1, scores[3]], [3, scores[5]], [9, scores[1]]]
    assert ax.get_legend().get_texts()[1].get_text() == f"weights={AWKWARD[0]}"
    ax = drawn(plot.search_scores(search, by="weights"))
    assert [label.get_text() for label in ax.get_xticklabels()] == ["uniform", AWKWARD[0]]


def test_reliability():
    model = fp.KNeighborsClassifier(4).fit(np.arange(8)[:, None], list("aaaababb"))
    ax = drawn(plot.reliability(model, [[0], [0], [0], [7], [7]], list("abzbb"), n_bins=5))
    assert ax.lines[0].get_xydata().tolist() == [[0.75, 1], [1, 1 / 3]]
    with pytest.raises(ValueError, match="y has class 0, but the classifier has classes 'a', 'b'"):
        plot.reliability(model, [[0]], [0])
    with pytest.raises(TypeError, match="CalibratedClassifier"):
        plot.reliability(fp.MEDClassifier(), [[0]], [0])


@pytest.mark.parametrize(("module", "missing"), [("plot", "matplotlib"), ("distributed", "dask")])
def test_a_missing_extra_is_named(module, missing):
    code = f"""
        import sys
        sys.modules["{missing}"] = None
        try:
            import fastproto.{module}
        except ImportError as error:
            print(error)
    """
    assert "fastproto-classify[" in run_code(code)


def test_confusion_shows_a_rare_class_as_strongly_as_a_common_one():
    X, y = np.r_[np.zeros(98), 9, 9][:, None], np.repeat([0, 1], [98, 2])
    ax = fp.plot.confusion(fp.leave_one_out(fp.MEDClassifier(), X, y))
    assert ax.images[0].get_array().tolist() == [[1, 0], [0, 1]]
    assert [text.get_text() for text in ax.texts] == ["98", "0", "0", "2"]


def test_no_legend_covers_the_axes(rng):
    X, y = blobs(rng, 60, 2)
    knn = fp.KNeighborsClassifier()
    search = fp.LeaveOneOutSearch(knn, {"n_neighbors": [1, 3], "p": [1, 2]}).fit(X, y)
    for ax in (
        fp.plot.decision_regions(knn.fit(X, y), X, y, resolution=9),
        fp.plot.search_scores(search),
        fp.plot.loo_curve(fp.leave_one_out_curve(knn, X, y)),
        fp.plot.training_history(fp.CDWClassifier(max_iter=3).fit(X, y)),
        *fp.plot.whitening(X),
    ):
        ax.figure.draw_without_rendering()
        box = ax.get_legend().get_window_extent()
        assert not box.overlaps(ax.bbox)
        assert ax.figure.bbox.contains(*box.min) and ax.figure.bbox.contains(*box.max)
