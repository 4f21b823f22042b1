"""The engine with no screen: nothing to prepare, and a float64 distance for every pair."""

import numpy as np

from fastproto._engines.best import in_parts
from fastproto._engines.engine import Engine, Tactics
from fastproto._jit.memory import Array
from fastproto._jit.parallel import Kernel
from fastproto._jit.run import Run, ceil_div
from fastproto._jit.tuning import TUNING
from fastproto._kernels.collect import Job
from fastproto._kernels.exact import quick_distance
from fastproto._kernels.rows import Rows, as_rows, copy_row
from fastproto._kernels.topk import Batch, absorb, make_batches

_SPARE_ROWS = 16  # Keeps two workers' queries off one cache line.
_LEAST_RUN = 32  # Distances taken between two looks at the list.


@Kernel
def _direct(
    task: int,
    worker: int,
    job: Job,
    step: int,
    chunk: int,
    spare: Array,
    copies: Rows,
    batches: Batch,
) -> None:
    """`copies` views `spare`, where each worker keeps its current query as float64."""
    parts, count, k = len(job.scores), len(job.ids), job.scores.shape[2]
    block, part = divmod(task, parts)
    batch = Batch(batches.scores[worker], batches.indices[worker])
    run, stop_row, copy = max(_LEAST_RUN, 2 * k), count * (part + 1) // parts, worker * _SPARE_ROWS
    for first in range(count * part // parts, stop_row, chunk):
        stop = min(first + chunk, stop_row)
        for query in range(block * step, min((block + 1) * step, len(job.skip))):
            scores = job.scores[part, query]
            indices = job.indices[part, query]
            skip = job.skip[query]
            copy_row(job.queries, query, spare[copy])
            for start in range(first, stop, run):
                held, worst = 0, scores[k - 1]
                for row in range(start, min(start + run, stop)):  # No branch waits for a distance.
                    score = job.sign * quick_distance(job.norm, copies, copy, job.prototypes, row)
                    batch.scores[row - start] = score
                for at in range(min(run, stop - start)):
                    score, index = batch.scores[at], job.ids[start + at]
                    batch.scores[held], batch.indices[held] = score, index
                    held += (score <= worst) & (index != skip)
                if held:
                    absorb(scores, indices, batch, held)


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

    def search(self, job: Job, tactics: Tactics, run: Run) -> Array:
        blocks, parts = share_out(job, tactics.seconds, run.workers, least=4)
        step = ceil_div(len(job.skip), blocks)
        k, workers = job.scores.shape[2], blocks * parts
        chunk = max(4 * k, 2 * TUNING.panel_bytes // job.prototypes.raw.shape[1])
        spare = np.empty((workers * _SPARE_ROWS, job.queries.width))
        arguments = (
            step,
            chunk,
            spare,
            as_rows(spare),
            make_batches(workers, max(_LEAST_RUN, 2 * k)),
        )
        in_parts(job, parts, lambda split: _direct(workers, workers, split, *arguments))
        return np.empty(0, np.intp)
