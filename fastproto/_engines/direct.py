"""The engine with no screen: nothing to prepare, and a float64 distance for every pair."""

import numpy as np

from fastproto._engines.best import in_parts
from fastproto._engines.engine import Engine, Tactics
from fastproto._engines.tuning import TUNING
from fastproto._kernels.collect import Job
from fastproto._kernels.exact import distance
from fastproto._kernels.topk import push
from fastproto._runtime.memory import Array
from fastproto._runtime.parallel import Kernel
from fastproto._runtime.run import ceil_div

_BLOCK = 16  # Queries that share one reading of a prototype.


@Kernel
def _direct(task: int, worker: int, job: Job, step: int) -> None:
    parts, count = len(job.scores), len(job.ids)
    block, part = divmod(task, parts)
    stop = min((block + 1) * step, len(job.skip))
    for top in range(block * step, stop, _BLOCK):
        for row in range(count * part // parts, count * (part + 1) // parts):
            for query in range(top, min(top + _BLOCK, stop)):
                score = job.sign * distance(job.norm, job.queries, query, job.prototypes, row)
                if score <= job.scores[part, query, 0] and job.ids[row] != job.skip[query]:
                    push(job.scores[part, query], job.indices[part, query], score, job.ids[row])


def share_out(job: Job, seconds_per_query: float, workers: int, least: int) -> tuple[int, int]:
    """(blocks of queries, parts of the prototypes): the parts are for when queries are few."""
    _, queries, k = job.scores.shape
    workers = max(1, min(workers, int(queries * seconds_per_query / TUNING.task_seconds)))
    if queries >= least * workers:
        return workers, 1
    room = TUNING.slot_bytes // (16 * queries * k)
    parts = max(1, min(workers, len(job.ids) // (4 * k), room))
    return min(queries, workers // parts), parts


class Direct(Engine):
    name = "direct"

    def search(self, job: Job, tactics: Tactics, workers: int) -> Array:
        blocks, parts = share_out(job, tactics.seconds, workers, least=4)
        step = ceil_div(len(job.skip), blocks)
        in_parts(job, parts, lambda split: _direct(blocks * parts, workers, split, step))
        return np.empty(0, np.intp)
