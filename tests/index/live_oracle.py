"""A live index as plain lists, whose searches sort every allowed pair."""

import math

from fastproto import reference


class ListIndex:
    def __init__(self, rows, labels, metric="euclidean"):
        self.rows, self.labels, self.n_given, self._metric = {}, {}, 0, metric
        self.add(rows, labels)

    def add(self, rows, labels):
        new = list(range(self.n_given, self.n_given + len(rows)))
        self.rows.update(zip(new, rows.tolist(), strict=True))
        self.labels.update(zip(new, list(labels), strict=True))
        self.n_given += len(rows)
        return new

    def remove(self, indices):
        for index in set(indices):
            del self.rows[index], self.labels[index]

    @property
    def classes(self):
        return sorted(set(self.labels.values()))

    def pairs(self, queries, where=None, same_label=None, other_label=None):
        """For each query, the (distance, index) of each row that it may see, ascending."""
        own = list(self.rows) if queries is None else [None] * len(queries)
        asked = list(self.rows.values()) if queries is None else queries.tolist()
        if not (self.rows and asked):
            return [[] for _ in asked]
        matrix = reference.pairwise_distances(asked, list(self.rows.values()), self._metric)
        return [
            sorted(
                (distance, index)
                for distance, index in zip(distances, self.rows, strict=True)
                if index != own[at]
                and (where is None or index in where)
                and (same_label is None or self.labels[index] == same_label[at])
                and (other_label is None or self.labels[index] != other_label[at])
            )
            for at, distances in enumerate(matrix)
        ]


def best(pairs, k, sign=1):
    """The first k by sign times distance and then index, padded."""
    ranked = sorted(pairs, key=lambda pair: (sign * pair[0], pair[1]))
    return (ranked + [(math.inf, -1)] * k)[:k]
