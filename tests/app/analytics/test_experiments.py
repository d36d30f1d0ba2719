import sys
from collections import Counter
from itertools import count

import pytest
from sqlalchemy import event

from pgcn import times
from pgcn.analytics.placement_cache import PlacementVariant, VariantAssigner
from pgcn.analytics.serving_log_buffer import ServingLogBuffer
from pgcn.store import schema
from pgcn.store.analytics import assignments, attribution, experiments, placements
from pgcn.store.events import event_log
from pgcn.store.events.retention import RetentionSweeper
from pgcn.validation import parse_events
from tests.app.analytics.helpers import VARIANTS, parse_success
from tests.app.analytics.test_attribution import count_rows


def iterate_variant_users(variant, experiment="test"):
    assigner = VariantAssigner(experiment, [1, 1])
    return (user for n in count() if assigner.assign_variant(user := f"user-{n}") == variant)


def test_assignment_follows_weights_and_is_independent_across_experiments():
    users = [f"user-{n}" for n in range(40_000)]
    first, second = VariantAssigner("first", [1, 3]), VariantAssigner("second", [1, 1])
    cells = Counter((first.assign_variant(user), second.assign_variant(user)) for user in users)
    for (variant, _), user_count in cells.items():
        assert abs(user_count - (5000, 15_000)[variant]) < 300
    # Changing the hash would reassign users during a running experiment.
    assert "".join(str(second.assign_variant(user)) for user in users[:16]) == "0011100101000110"


def test_running_experiment_rejects_edits_duplicates_and_placement_deletion(shop_client):
    api = shop_client.http
    for variants, field in (
        (VARIANTS[:1], "variants"),
        (VARIANTS[:1] * 2, "variants"),
        ([*VARIANTS, {"name": "c", "weight": 0}], "variants.2.weight"),
        ([*VARIANTS, {"name": "c", "holdout": True, "options": {"k": 1}}], "variants.2"),
        ([*VARIANTS, {"name": "c", "options": {"filter": "x > 1"}}], "variants.2.options.filter"),
    ):
        reply = shop_client.start_experiment(variants=variants)
        assert (reply.status_code, reply.json()["field"]) == (422, field)
    assert shop_client.start_experiment(placement="nowhere").status_code == 404

    assert parse_success(shop_client.start_experiment()) == parse_success(
        shop_client.start_experiment()
    )
    assert shop_client.get_experiment()["winner"] is None
    for rejected in (
        shop_client.start_experiment(variants=VARIANTS[::-1]),
        shop_client.start_experiment(metric="click_rate"),
        shop_client.start_experiment("second"),
        api.delete("/placements/home"),
        api.delete("/experiments/test"),
        api.post("/experiments/test/adopt"),
    ):
        assert rejected.status_code == 409
    assert parse_success(api.post("/experiments/test/stop"))["status"] == "stopped"
    assert "variant" not in shop_client.get_list("ann")
    assert shop_client.start_experiment().status_code == 409
    parse_success(api.delete("/experiments/test"))
    assert parse_success(api.get("/experiments")) == {"experiments": []}


def test_user_metrics_cover_purchases_from_first_exposure_to_stop(shop_client):
    ann, bob = next(iterate_variant_users(0)), next(iterate_variant_users(1))
    parse_success(
        shop_client.start_experiment(variants=[{"name": "own", "holdout": True}, {"name": "model"}])
    )
    shop_client.send_event(bob, "sofa", "purchase", price=900, order_id="earlier")
    held_out, shown = shop_client.get_list(ann), shop_client.get_list(bob)
    assert (held_out["variant"], held_out["holdout"], held_out["items"]) == ("own", True, [])
    assert (
        parse_success(shop_client.http.get(f"/popular?placement=home&user_id={bob}"))["variant"]
        == "model"
    )
    anonymous = parse_success(shop_client.http.post("/recommendations", json={"placement": "home"}))
    assert anonymous["variant"] == "own"

    shop_client.send_event(ann, "own-pick", "view", recommendation_id=held_out["recommendation_id"])
    shop_client.send_event(ann, "other", "view", recommendation_id=anonymous["recommendation_id"])
    shop_client.send_event(ann, "lamp", "purchase", price=20, value=2)
    shop_client.send_click(bob, shown, type="purchase", price=5)
    shop_client.send_event(bob, "sofa", "purchase", price=100)
    shop_client.send_event(bob, "sofa", "return", order_id="earlier")
    shop_client.send_event("never-shown", "lamp", "purchase", price=20)
    parse_success(shop_client.http.post("/experiments/test/stop"))
    shop_client.send_event(bob, "lamp", "purchase", price=20)
    shop_client.send_event(ann, "lamp", "return")

    totals = shop_client.get_variant_totals("users", "lists", "clicks", "purchases", "revenue")
    assert totals == {"own": (1, 1, 1, 1, 20), "model": (1, 2, 1, 2, 105)}
    assert shop_client.get_experiment()["anonymous_lists"] == 1
    assert (shop_client.get_report()["lists"], *shop_client.get_placement_totals()) == (2, 1, 1, 5)


def test_merged_user_counts_once_in_their_earliest_variant(shop_client, store):
    visitor, account = next(iterate_variant_users(0)), next(iterate_variant_users(1))
    parse_success(shop_client.start_experiment())
    shop_client.get_list(visitor)
    shop_client.send_event(account, "lamp", "purchase", price=20)
    shop_client.send_click(account, shop_client.get_list(account), type="purchase", price=1)
    assert shop_client.get_variant_totals("users", "revenue") == {
        "control": (1, 0),
        "model": (1, 1),
    }
    shop_client.merge_users(visitor, account)
    shop_client.get_list(account)
    assert shop_client.get_variant_totals("users", "clicks", "revenue") == {"control": (1, 1, 21)}

    parse_success(shop_client.http.delete(f"/users/{account}"))
    assert [(v["users"], v["revenue"]) for v in shop_client.get_experiment()["variants"]] == [
        (0, 0)
    ] * 2
    assert count_rows(store, schema.assignments) == 0


def test_buffered_exposures_respect_merges_and_erasures(shop_client, store):
    parse_success(shop_client.start_experiment())
    worker = ServingLogBuffer(store)
    for user_id in ("visitor", "erased"):
        worker.add(PlacementVariant("home", {}, 1, 1), user_id, times.now(), 0, [])
    shop_client.merge_users("visitor", "ann")
    parse_success(shop_client.http.delete("/users/erased"))
    shop_client.send_event("ann", "lamp", "purchase", price=20)
    assert shop_client.get_variant_totals("users") == {}
    worker.flush()
    assert shop_client.get_variant_totals("users", "revenue") == {"model": (1, 20)}


def test_retention_reduces_running_totals_and_preserves_stopped_totals(
    shop_client, store, advance_days
):
    parse_success(shop_client.start_experiment())
    users = iterate_variant_users(0)
    for price in (10, 1):
        shop_client.send_click(
            user := next(users), shop_client.get_list(user), type="purchase", price=price
        )
        advance_days(4)
    assert shop_client.get_variant_totals("users", "revenue") == {"control": (2, 11)}
    RetentionSweeper(store, days=6).sweep()
    assert shop_client.get_variant_totals("users", "revenue") == {"control": (1, 1)}
    parse_success(shop_client.http.post("/experiments/test/stop"))
    RetentionSweeper(store, days=1).sweep()
    assert shop_client.get_variant_totals("users", "revenue") == {"control": (1, 1)}
    assert count_rows(store, schema.assignments) == 0


def test_winner_is_adopted_and_assignments_are_deleted_after_finalization(
    shop_client, store, advance_days
):
    parse_success(
        shop_client.start_experiment(
            variants=[{"name": "control"}, {"name": "short", "options": {"k": 2}}]
        )
    )
    worker, purchases = ServingLogBuffer(store), []
    for variant, purchase_interval in ((0, 10), (1, 2)):
        for n, user_id in zip(range(200), iterate_variant_users(variant), strict=False):
            worker.add(PlacementVariant("home", {}, 1, variant), user_id, times.now(), 0, [])
            purchases += [{"user_id": user_id, "item_id": "x", "type": "buy"}] * (
                n % purchase_interval == 0
            )
    worker.flush()
    parse_success(shop_client.http.post("/interactions", json=purchases))
    result = parse_success(shop_client.http.post("/experiments/test/adopt"))
    lift = result["variants"][1]["lifts"]["conversion"]
    assert 0 < lift["low"] < lift["estimate"] == 4
    assert (result["winner"], result["adopted"]) == ("short", "short")
    assert len(shop_client.get_list("ann")["items"]) == 2

    for days, remaining_count in ((assignments.FINALIZATION_DELAY_DAYS - 1, 400), (2, 0)):
        advance_days(days)
        assignments.delete_finalized(store)
        assert count_rows(store, schema.assignments) == remaining_count
    assert shop_client.get_experiment() == result


def test_adoption_is_exclusive_and_idempotent(shop_client):
    api = shop_client.http
    parse_success(
        shop_client.start_experiment(
            variants=[{"name": "control"}, {"name": "short", "options": {"k": 2}}]
        )
    )
    parse_success(api.post("/experiments/test/adopt?variant=short"))
    assert api.post("/experiments/test/adopt?variant=control").status_code == 409
    parse_success(api.put("/placements/home", json={"k": 3}))
    assert parse_success(api.post("/experiments/test/adopt?variant=short"))["adopted"] == "short"
    assert len(shop_client.get_list("ann")["items"]) == 3


def test_erasure_subtracts_very_large_revenue_exactly(shop_client):
    parse_success(shop_client.start_experiment())
    user_ids = [user_id for user_id, _ in zip(iterate_variant_users(0), range(3), strict=False)]
    for user_id, price in zip(user_ids, (5, 987_654_321_098.7653, sys.float_info.max), strict=True):
        shop_client.send_click(user_id, shop_client.get_list(user_id), type="purchase", price=price)
    assert shop_client.get_variant_totals("buyers") == {"control": (3,)}
    for user_id in user_ids[1:]:
        parse_success(shop_client.http.delete(f"/users/{user_id}"))
    assert shop_client.get_variant_totals("buyers", "revenue") == {"control": (1, 5)}


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_attribution_fetches_few_rows_under_the_write_lock(store):
    """Each fetched row reacquires the GIL, with the write lock held."""
    with store.write() as connection:
        placements.upsert_placement(connection, "home", {})
        experiments.start_experiment(
            connection, "test", "home", [experiments.VariantConfig(n, 1, {}) for n in "ab"]
        )
        placement_variant = PlacementVariant(
            "home", {}, experiments.get_experiment(connection, "test").number
        )
    worker, sent = ServingLogBuffer(store), []
    for user_id in map(str, range(90)):
        list_id = worker.add(placement_variant, user_id, times.now(), 0, ["tea"])
        sent.append(
            {"user_id": user_id, "item_id": "tea", "type": "buy", "recommendation_id": list_id}
        )
    worker.flush()
    with store.write() as connection:
        event_log.append_batches(connection, [parse_events(sent)])

    rows = []

    @event.listens_for(store._engine, "checkout")
    def record_rows(driver, *_):
        driver.row_factory = lambda _, row: rows.append(row) or row

    attribution.attribute_new_events(store, 1)
    assert 0 < len(rows) < 30
    with store.read() as connection:
        assert experiments.get_experiment(connection, "test").totals[0].buyers == 90
