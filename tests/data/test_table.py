import numpy as np
import pytest

from fastproto._data.table import in_range


@pytest.mark.parametrize("n_rows", [1, 9, 10, 100])
@pytest.mark.parametrize(
    ("dtype", "bad"),
    [("f4", np.nan), ("f4", -np.inf), ("f8", np.nan), ("f8", np.inf), ("f8", -2e300)],
)
def test_a_bad_cell_is_found_in_a_block_of_any_size(n_rows, dtype, bad):
    block = np.full((n_rows, 7), -3e38, dtype)
    assert in_range(block, 2)
    for position in (0, block.size // 2, block.size - 1):
        spoilt = block.copy()
        spoilt.flat[position] = bad
        assert not in_range(spoilt, 2)
