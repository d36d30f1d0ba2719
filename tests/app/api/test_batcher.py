import asyncio

import pytest

from pgcn.api.batcher import Batcher
from pgcn.errors import Unavailable


def test_concurrent_jobs_share_batches_and_get_their_own_results():
    sizes = []

    def double_jobs(jobs):
        sizes.append(len(jobs))
        return [2 * job for job in jobs]

    async def submit_all():
        batcher = Batcher(double_jobs, batch_size=4, queue_size=10)
        futures = [batcher.submit(job) for job in range(10)]
        with pytest.raises(Unavailable, match="overloaded"):
            batcher.submit(10)
        futures.pop(0).cancel()
        return [*await asyncio.gather(*futures), await batcher.submit(10)]

    assert asyncio.run(submit_all()) == list(range(2, 21, 2))
    assert sizes == [4, 4, 2, 1]


def test_unavailable_error_fails_all_queued_jobs():
    attempts = []

    def raise_unavailable(jobs):
        attempts.append(jobs)
        raise Unavailable("down")

    async def submit_all():
        batcher = Batcher(raise_unavailable, batch_size=1, queue_size=10)
        return await asyncio.gather(*map(batcher.submit, range(3)), return_exceptions=True)

    assert [type(result) for result in asyncio.run(submit_all())] == [Unavailable] * 3
    assert attempts == [[0]]
