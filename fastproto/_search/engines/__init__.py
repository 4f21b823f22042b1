"""The list of engines, which is all that code outside this folder may import from it."""

from fastproto._search.engine import Engine
from fastproto._search.engines.clusters.engine import CLUSTERS
from fastproto._search.engines.direct import DIRECT
from fastproto._search.engines.inverted.engine import INVERTED
from fastproto._search.engines.projection.engine import PROJECTION
from fastproto._search.engines.scan.engines import FLOAT32, INT8, INT16, MATRIX, NARROW
from fastproto._search.engines.stream.engine import STREAM
from fastproto._search.engines.tree.engine import TREE
from fastproto._search.engines.two_sums.bits import BITS
from fastproto._search.engines.two_sums.terms import TERMS

# The planner asks them in this order, so those whose estimates need no look at the data come first.
# Code outside the package may add to it.
ENGINES_BY_NAME: dict[str, Engine] = {
    engine.name: engine
    for engine in (
        DIRECT,
        STREAM,
        FLOAT32,
        INT16,
        INT8,
        MATRIX,
        NARROW,
        PROJECTION,
        TREE,
        CLUSTERS,
        BITS,
        TERMS,
        INVERTED,
    )
}
