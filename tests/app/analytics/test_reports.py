import csv
import io

import pytest

from tests.app.analytics.helpers import ShopClient, parse_success
from tests.app.dashboard.helpers import extract_text

FORMULA = "=1+1, “é”"


def test_report_has_orders_top_items_currency_and_csv_for_chosen_dates(start_api, advance_days):
    client = ShopClient(api := start_api(currency="eur")).set_up_shop()
    shown, shown_to_bob = client.get_list("ann"), client.get_list("bob")
    first = client.send_click("ann", shown, 1, "purchase", price=10, order_id="1")
    second = client.send_click("ann", shown, 2, "purchase", price=30, order_id="1")
    client.send_click("bob", shown_to_bob, 1, "purchase", price=0.5, order_id="1")
    client.send_event("ann", second, "return", price=5)
    parse_success(api.put("/items", json=[{"item_id": second, "title": FORMULA}]))
    first_date = client.get_report()["end_date"]
    advance_days(2)
    client.send_click("cat", client.get_list("cat"), type="purchase", price=100)

    def get_report(**query):
        return parse_success(api.get("/placements/home/report", params=query))

    assert (get_report()["orders"], get_report(days=1)["revenue"]) == (3, 100)
    report = get_report(start_date=first_date, end_date=first_date)
    assert (
        report
        == get_report(start_date=first_date, days=1)
        == get_report(end_date=first_date, days=1)
    )
    assert [report[name] for name in ("orders", "purchases", "revenue", "currency")] == [
        2,
        3,
        35.5,
        "EUR",
    ]
    assert (report["items_shown"], report["days"][0]["items_shown"]) == (None, 4)
    assert [
        (item["item_id"], item["purchases"], item["revenue"]) for item in report["top_items"]
    ] == [
        (second, 1, 25),
        (first, 2, 10.5),
    ]

    def read_csv(url, table):
        reply = api.get(url, params={"end_date": first_date, "table": table})
        return list(csv.DictReader(io.StringIO(reply.content.decode("utf-8-sig"))))

    for url in ("/placements/home/report.csv", "/dashboard/reports.csv"):
        [day] = read_csv(url, "days")
        assert (day["day"], day["orders"], day["revenue"], day["currency"]) == (
            first_date,
            "2",
            "35.5",
            "EUR",
        )
        assert read_csv(url, "top_items")[0]["title"] == f"'{FORMULA}"
        assert len(read_csv(url, "positions")) == 4
    text = extract_text(api.get("/dashboard/reports", params={"end_date": first_date}))
    for expected in ("Revenue €35.50", "in 2 orders", f"{FORMULA} 1 €25.00", "home 2 3 €35.50"):
        assert expected in text

    parse_success(api.delete("/users/ann"))
    report = get_report(end_date=first_date)
    assert (report["orders"], [item["revenue"] for item in report["top_items"]]) == (1, [0.5])


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_invalid_periods_are_refused(shop_client):
    for query in (
        "start_date=2026-02-02&end_date=2026-02-01",
        "start_date=2026-02-01&end_date=2026-02-02&days=2",
        "start_date=1990-01-01",
        "end_date=0001-01-01",
        "end_date=yesterday",
    ):
        assert shop_client.http.get(f"/placements/home/report?{query}").status_code == 422
    page = shop_client.http.get("/dashboard/reports?start_date=2026-02-02&end_date=2026-02-01")
    assert "The start date must not be after the end date." in extract_text(page)


def test_reused_name_starts_an_empty_report_and_keeps_the_old_totals(shop_client):
    api, old_list = shop_client.http, shop_client.get_list("ann")
    shop_client.send_click("ann", old_list, type="purchase", price=10)
    parse_success(api.delete("/placements/home"))
    parse_success(api.put("/placements/home", json={"k": 2}))
    shop_client.send_click("ann", old_list, 2, "purchase", price=5)
    report = shop_client.get_report()
    assert [report[name] for name in ("lists", "revenue", "orders", "items_shown")] == [0] * 4

    shop_client.send_click("bob", shop_client.get_list("bob"), type="purchase", price=1)
    assert shop_client.get_placement_totals() == (1, 1, 1)
    assert "home (deleted) 1 2 15.00 home 1 1 1.00" in extract_text(api.get("/dashboard/reports"))
    assert [
        line
        for line in api.get("/metrics").text.splitlines()
        if line.startswith("pgcn_placement_revenue")
    ] == ['pgcn_placement_revenue{placement="home"} 1.0']
