from collections import Counter, defaultdict
from random import Random

from tests.app.analytics.helpers import ShopClient, parse_success
from tests.processes import wait_until

METRICS = ("users", "lists", "clicks", "purchases", "revenue")


def simulate_user(shop_client, user_id, rng):
    """Simulate one user, and return their variant and its and the placement's expected deltas."""
    variant_deltas, placement_deltas = Counter(users=1), Counter()
    shop_client.send_event(user_id, "sofa", "purchase", price=500)
    lists = [shop_client.get_list(user_id) for _ in range(rng.randint(1, 2))]
    [variant] = {shown["variant"] for shown in lists}
    variant_deltas["lists"] = len(lists)
    if rng.random() < 0.6:
        buyer = user_id if rng.random() < 0.7 else f"account-of-{user_id}"
        position, price = rng.randint(1, 4), rng.randint(1, 99)
        for _retry in range(2):
            item = shop_client.send_click(user_id, lists[-1], position, event_id=f"click-{user_id}")
            shop_client.send_event(
                buyer, item, "purchase", price=price, value=3, event_id=f"buy-{user_id}"
            )
        if returned := rng.randint(0, 1):
            shop_client.send_event(buyer, item, "return")
        shop_client.merge_users(user_id, user_id := buyer)
        placement_deltas.update(clicks=1, purchases=1, revenue=price * (3 - returned))
    if rng.random() < 0.4:
        shop_client.send_event(user_id, "unlisted", "purchase", price=7)
        variant_deltas.update(purchases=1, revenue=7)
    if rng.random() < 0.1:
        parse_success(shop_client.http.delete(f"/users/{user_id}"))
        return variant, Counter(lists=len(lists)), Counter(lists=len(lists))
    return variant, variant_deltas + placement_deltas, placement_deltas + Counter(lists=len(lists))


def test_totals_match_client_counts_after_a_graceful_shutdown(pgcn, start_api):
    server = pgcn.serve("--no-trainer", workers=2)
    server.http.headers["Connection"] = "close"  # So that either worker may take any request.
    shop_client, rng = ShopClient(server.http).set_up_shop(), Random(2)
    parse_success(server.http.put("/placements/home", json={"k": 4, "category": "tea"}))
    parse_success(shop_client.start_experiment())
    # A worker that has loaded this placement has loaded the experiment too.
    probe = {"placement": "probe"}
    parse_success(server.http.put("/placements/probe", json={"category": "tea"}))

    def are_both_workers_ready():
        """Block ids in the pattern A, B, A can only come from two workers."""
        replies = [server.http.get("/popular", params=probe).json() for _ in range(3)]
        first, second, third = (reply["recommendation_id"].partition("-")[0] for reply in replies)
        # Each worker polls the catalog separately from the placements.
        return first == third != second and all(reply["items"] for reply in replies)

    wait_until(are_both_workers_ready)
    by_variant, placement_totals = defaultdict(Counter), Counter()
    for number in range(12):  # With this seed, they click, sign in, return and are erased.
        variant, variant_deltas, placement_deltas = simulate_user(
            shop_client, f"user-{number}", rng
        )
        by_variant[variant].update(variant_deltas)
        placement_totals.update(placement_deltas)
    by_variant[shop_client.get_list("the last")["variant"]].update(users=1, lists=1)
    placement_totals["lists"] += 1
    server.terminate()
    assert server.wait(30) == 0

    after_restart = ShopClient(start_api())
    expected = {
        name: tuple(counts[metric] for metric in METRICS) for name, counts in by_variant.items()
    }
    assert after_restart.get_variant_totals(*METRICS) == expected
    assert {name: after_restart.get_report()[name] for name in METRICS[1:]} == placement_totals
