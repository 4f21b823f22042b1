import io
import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
import saved
import scipy.sparse
from support import ROOT, run_code

import fastproto as fp
from fastproto import _saving


@pytest.mark.parametrize("number", range(1, _saving.FORMAT + 1))
def test_every_released_format_still_opens(number):
    queries, cases = pickle.loads((saved.FIXTURES / f"format-{number}.pickle").read_bytes())
    assert saved.check(queries, cases) >= 19
    for model, _ in cases:
        before = saved.answers(model, queries)[1]
        if grow := getattr(model, "partial_fit", None) or getattr(model, "add", None):
            grow(queries, list("aabbcc"))
            assert not np.array_equal(saved.answers(model, queries)[1], before)


@pytest.mark.parametrize("number", range(2, _saving.FORMAT + 1))
def test_every_released_neighbours_estimator_still_opens(number):
    fixture = saved.FIXTURES / f"format-{number}-neighbors.pickle"
    assert saved.check(*pickle.loads(fixture.read_bytes())) >= 15


@pytest.mark.parametrize("number", range(3, _saving.FORMAT + 1))
def test_every_released_sparse_model_still_opens(number):
    fixture = saved.FIXTURES / f"format-{number}-sparse.pickle"
    assert saved.check(*pickle.loads(fixture.read_bytes())) >= 5


@pytest.mark.parametrize("number", range(4, _saving.FORMAT + 1))
def test_every_released_live_index_still_opens(number):
    queries, cases = pickle.loads((saved.FIXTURES / f"format-{number}-live.pickle").read_bytes())
    assert saved.check(queries, cases) >= 4
    for index, _ in cases[:3]:
        assert index.indices.tolist() == [*range(1, 7), *range(8, 33)]
        assert index.add(queries[:1], ["a"]).tolist() == [34]


@pytest.mark.parametrize("number", range(4, _saving.FORMAT + 1))
def test_every_released_composite_model_still_opens(number):
    fixture = saved.FIXTURES / f"format-{number}-composite.pickle"
    assert saved.check(*pickle.loads(fixture.read_bytes())) >= 4


@pytest.mark.parametrize("number", range(7, _saving.FORMAT + 1))
@pytest.mark.parametrize("kind", ["tables", "scikit-learn"])
def test_every_released_model_of_these_kinds_still_opens(number, kind):
    fixture = saved.FIXTURES / f"format-{number}-{kind}.pickle"
    assert saved.check(*pickle.loads(fixture.read_bytes())) >= 3


def test_a_cdw_model_from_before_batches_can_be_fitted_again():
    queries, cases = pickle.loads((saved.FIXTURES / "format-1.pickle").read_bytes())
    model = next(model for model, _ in cases if isinstance(model, fp.CDWClassifier))
    assert model.get_params()["batch_size"] is None
    assert len(model.fit(queries, list("aabbcc")).prototypes_) == 6


def test_a_prototype_model_from_before_matrices_stays_diagonal():
    queries, cases = pickle.loads((saved.FIXTURES / "format-4-composite.pickle").read_bytes())
    model = next(model for model, _ in cases if isinstance(model, fp.PrototypeClassifier))
    assert (model.get_params()["rank"], model.components_) == (0, None)
    assert model.fit(queries, list("aabbcc")).components_ is None


class OnlyPlain(pickle.Unpickler):
    def find_class(self, module, name):
        is_public = module.startswith("fastproto") and "._" not in module
        is_numpy = module.startswith("numpy") and not module.startswith("numpy.random")
        is_plain = is_numpy or module in ("datetime", "builtins")
        assert is_public or is_plain, (module, name)
        return super().find_class(module, name)


def reopened(value):
    return OnlyPlain(io.BytesIO(pickle.dumps(value))).load()


@pytest.mark.parametrize("collection", saved.COLLECTIONS.values())
def test_only_public_names_and_arrays_are_saved(collection):
    assert saved.check(*reopened(collection()))


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series(pd.date_range("2020", periods=4, tz="Europe/Paris")),
        pd.Series(pd.period_range("2020", periods=4, freq="M")),
        pd.cut([1, 2, 3, 4], 4),
    ],
)
def test_labels_and_columns_of_pandas_are_saved_as_plain_values(labels):
    X = pd.DataFrame(np.eye(4), columns=pd.date_range("2020", periods=4))
    for model in fp.MEDClassifier(), fp.KNeighborsClassifier(1):
        assert reopened(model.fit(X, labels)).predict(X).tolist() == list(labels)
    assert reopened(fp.PrototypeIndex(X, labels)).labels(range(4)).tolist() == list(labels)


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
def test_a_random_state_is_saved_as_plain_values(bits):
    model = fp.NeighborhoodComponentsAnalysis(random_state=np.random.RandomState(bits(3)))
    assert reopened(model).random_state.rand() == np.random.RandomState(bits(3)).rand()


def test_a_precomputed_graph_is_saved_as_arrays():
    graph = scipy.sparse.csr_matrix(
        fp.KNeighborsTransformer(n_neighbors=1).fit_transform(np.eye(4))
    )
    model = reopened(fp.NearestNeighbors(n_neighbors=1, metric="precomputed").fit(graph))
    assert model.kneighbors()[1].tolist() == [[1], [0], [0], [0]]


@pytest.mark.slow
def test_into_a_process_for_another_processor(tmp_path):
    collection = saved.collection()
    joblib.dump(collection, tmp_path / "models.joblib")
    (tmp_path / "models.pickle").write_bytes(pickle.dumps(collection))
    code = """
        import sys, pickle, joblib
        sys.path.insert(0, sys.argv[1])
        import saved
        print(saved.check(*joblib.load(sys.argv[2] + "/models.joblib", mmap_mode="r")))
        print(saved.check(*pickle.load(open(sys.argv[2] + "/models.pickle", "rb"))))
    """
    output = run_code(code, ROOT / "tests", tmp_path, NUMBA_CPU_NAME="generic")
    assert output.split() == [str(len(collection[1]))] * 2


@pytest.mark.parametrize("model", [fp.MICDClassifier(), fp.PrototypeIndex([[0]])])
def test_a_newer_format_is_refused(monkeypatch, model):
    with monkeypatch.context() as future:
        future.setattr(_saving, "FORMAT", 99)
        data = pickle.dumps(model)
    with pytest.raises(ValueError, match="format 99.*Upgrade"):
        pickle.loads(data)


def test_a_singular_model_from_format_1_keeps_its_regulariser():
    """The file was written by the release that had format 1, with the models' own answers."""

    class WithoutPlans(pickle.Unpickler):
        """The file also holds a `Plan`, which is a record of one search and no model."""

        def find_class(self, module, name):
            return fp.Plan if name == "Plan" else super().find_class(module, name)

    with (saved.FIXTURES / "format-1-singular.pickle").open("rb") as file:
        X, y, cases, _ = WithoutPlans(file).load()
    assert saved.check(X, cases) == 3
    for model, (_, distances) in cases:
        np.testing.assert_allclose(model.ridge_, 0.3 * X.var(axis=0))
        with pytest.warns(fp.SingularCovarianceWarning):
            np.testing.assert_allclose(model.partial_fit(X, y).class_distances(X), distances)
