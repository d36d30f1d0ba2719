import json
import re

import pytest

from pgcn.demo.shop import seed_store
from pgcn.demo.traffic import simulate_traffic
from tests.app.analytics.helpers import ShopClient, parse_success
from tests.app.dashboard.helpers import extract_charts, extract_text


def test_overview_shows_attributed_revenue(api):
    visits = ShopClient(api).set_up_shop()
    visits.send_event("ann", "tea-1", "view")
    assert "No list was measured" in extract_text(api.get("/"))
    visits.send_click("ann", visits.get_list("ann"), type="purchase", price=12.5, value=2)
    visits.get_list("bob")
    visits.get_report()
    for page in (api.get("/"), api.get("/dashboard/placement?name=home")):
        assert "Revenue 25.00" in (text := extract_text(page))
        assert "50.0% of 2 lists" in text
        assert "simulated" not in text
        assert extract_charts(page)[0]["series"] == [["Revenue", [0] * 29 + [25]]]
    parse_success(api.delete("/placements/home"))
    assert "home (deleted) 2 1 25.00" in extract_text(api.get("/"))


def test_demo_traffic_is_marked_simulated_and_its_placements_are_valid(store, start_api):
    items, _ = seed_store(store)
    sent = simulate_traffic(store, items)
    api = start_api()
    for page in ("/", "/dashboard/experiments", "/dashboard/placement?name=home"):
        assert "simulated" in extract_text(api.get(page))
    clicks = 0
    for placement in parse_success(api.get("/placements"))["placements"]:
        name = placement["name"]
        parse_success(api.put(f"/placements/{name}", json=placement))
        assert len(parse_success(api.get(f"/popular?placement={name}"))["items"]) == placement["k"]
        clicks += ShopClient(api).get_report(name)["clicks"]
    assert clicks == sum(event.recommendation_id is not None for event in sent)
    assert parse_success(api.get("/experiments"))["experiments"][0]["winner"] == "personal"


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_experiment_form_refuses_stale_and_identical_variants_and_uses_plain_words(api):
    ShopClient(api).set_up_shop()
    parse_success(api.put("/placements/other", json={"k": 4}))

    def start_experiment(page, name="test"):
        etags = json.loads(re.search("data-etags='([^']+)'", page.text)[1])
        query = {"experiment": name, "placement": "home", "metric": "conversion", "share": 50}
        query |= {"control": "current", "challenger": "like other", "etag": list(etags.values())}
        return api.post("/dashboard/experiments", params=query)

    stale_page = api.get("/dashboard/experiments")
    assert "cannot be named" in extract_text(start_experiment(stale_page, ".."))
    assert "are identical" in extract_text(start_experiment(stale_page))
    parse_success(api.put("/placements/home", json={"k": 4, "max_per": {"category": 1}}))
    assert "“home” has just been changed" in extract_text(start_experiment(stale_page))
    parse_success(start_experiment(api.get("/dashboard/experiments")))
    assert "like other Caps: none" in extract_text(api.get("/dashboard/experiments"))
    for kind in ("recommendations", "similar", "bought-together", "buy-again", "popular"):
        preview = api.get("/dashboard/experiment", params={"name": "test", "kind": kind})
        assert "Caps: none, instead of at most 1 for each category" in extract_text(preview)
