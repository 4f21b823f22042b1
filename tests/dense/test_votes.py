import numpy as np
import pytest

from fastproto._dense.votes import least_column


@pytest.mark.parametrize("n_rows", [1, 63, 64, 1000])
def test_the_least_column_is_the_first_of_a_tie(rng, n_rows):
    values = rng.choice([0.0, 1.0, 2.0, np.inf], (n_rows, 4))
    expected = [row.index(min(row)) for row in values.tolist()]
    assert least_column(values, 2).tolist() == expected
