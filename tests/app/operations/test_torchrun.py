import sys
from pathlib import Path

import pytest
from numpy.testing import assert_equal

from pgcn.model.data.snapshot import Snapshot
from pgcn.store import registry
from tests.postgres import find_free_port
from tests.processes import wait_until
from tests.shop import add_events, build_shop_events, train_and_publish

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def build_torchrun_prefix():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    loopback_options = ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    return ["env", "GLOO_SOCKET_IFNAME=lo", *torchrun, *loopback_options]


def start_two_ranks(pgcn):
    return pgcn.start("train", "--cold", prefix=build_torchrun_prefix())


def list_runs(store):
    with store.read() as connection:
        return registry.list_runs(connection)


def test_two_ranks_publish_one_model_of_single_process_quality(store, settings, pgcn):
    add_events(store, build_shop_events(users=600))
    single_process_run = train_and_publish(store, settings)
    launcher = start_two_ranks(pgcn)
    assert launcher.wait(180) == 0, launcher.log.read_text()
    distributed_run, _ = list_runs(store)
    assert distributed_run.status == "published"
    assert distributed_run.metrics["events"] == single_process_run.metrics["events"]
    assert distributed_run.metrics["ndcg@10"] == pytest.approx(
        single_process_run.metrics["ndcg@10"], abs=0.03
    )


def test_the_ranks_end_with_equal_weights(pgcn):
    script = Path(__file__).with_name("train_on_a_rank.py")
    launcher = pgcn.spawn([*build_torchrun_prefix(), sys.executable, script, pgcn.directory])
    assert launcher.wait(180) == 0, launcher.log.read_text()
    first, second = (Snapshot.open(pgcn.directory / f"rank-{rank}") for rank in range(2))
    assert first.metrics["curve"] != second.metrics["curve"]  # Each drew its own batches.
    for part in ("item_vectors", "encoder", "training"):
        assert_equal(getattr(first, part), getattr(second, part))


def test_killed_rank_leaves_run_unpublished(store, pgcn):
    add_events(store, build_shop_events(users=3000))
    launcher = start_two_ranks(pgcn)
    wait_until(lambda: list_runs(store), timeout=120)
    next(rank for rank in launcher.children() if rank.environ()["RANK"] == "1").kill()
    assert launcher.wait(120) != 0
    assert list_runs(store)[0].status != "published"
