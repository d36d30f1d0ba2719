import re

from pgcn import times
from pgcn.store import registry, trainers
from tests.app.dashboard.helpers import (
    build_validation_metrics,
    extract_charts,
    extract_text,
    republish_model,
)


def extract_run_row(response, version):
    return re.search(rf"Model {version} live(.*?) Pin", extract_text(response))[1]


def test_failures_progress_and_the_curve_are_shown(shop, shop_api):
    with shop.write() as connection:
        failed = registry.begin_run(connection, "live", "", 0, 0)
        registry.finish_run(connection, failed, registry.RunStatus.FAILED, reason="out of <memory>")
    assert "out of &lt;memory&gt;" in shop_api.get("/").text
    with shop.try_training_lock():
        with shop.write() as connection:
            registry.update_run(
                connection, registry.begin_run(connection, "live", "", 0, 0), progress=0.25
            )
        response = shop_api.get("/dashboard/models")
    assert "Out of &lt;memory&gt;" in response.text
    assert "Training version 3: 25%" in response.text
    metrics = shop_api.get("/models").json()["models"][-1]["metrics"]
    assert extract_charts(response)[-1]["x"] == [point["step"] for point in metrics["curve"]]


def test_a_killed_trainer_is_not_shown_as_training(store, api, monkeypatch):
    def get_page_texts():
        return [extract_text(api.get(url)) for url in ("/", "/dashboard/models")]

    with store.try_training_lock():
        with store.write() as connection:
            trainers.send_heartbeat(connection, trainers.TrainerRecord("one", "", 0))
            registry.begin_run(connection, "live", "", 0, 0)
        assert all("Training version 1: 0%" in text for text in get_page_texts())
        assert not any("No trainer is alive" in text for text in get_page_texts())
    # A killed trainer leaves its run record and last heartbeat, and releases the lock.
    one_minute_later = times.now() + 60 * times.SECOND
    monkeypatch.setattr(times, "now", lambda: one_minute_later)
    for text in get_page_texts():
        assert "Training version" not in text
        assert "No trainer is alive" in text
        assert "was killed" in text


def test_metrics_show_case_counts_and_are_hidden_for_small_samples(shop, shop_api):
    republish_model(
        shop,
        check=build_validation_metrics(1, 0.0, 0.0),
        pooled=build_validation_metrics(4, 0.75, 0.5),
    )
    republish_model(shop, check=build_validation_metrics(1000, 0.3, 0.02))
    republish_model(
        shop,
        check=build_validation_metrics(3, 0.987, 0.4),
        pooled=build_validation_metrics(1003, 0.302, 0.02),
    )
    republish_model(shop, check={"steps": 0})
    response = shop_api.get("/dashboard/models?group=all")

    assert "1 case: too few to tell" in extract_run_row(response, 2)
    assert not re.search(r"0\.\d{3}", extract_run_row(response, 2))
    assert "0.300 ± 0.020 0.150 ± 0.010 popularity 1,000 cases" in extract_run_row(response, 3)
    assert "0.200 ± 0.010 own items" in extract_run_row(response, 3)
    assert "too few to tell with earlier runs: 0.302 ± 0.020 (1,003 cases)" in extract_run_row(
        response, 4
    )
    assert "0.987" not in response.text
    assert "Too few events to check it on." in extract_run_row(response, 5)

    chart = extract_charts(response)[0]
    assert (chart["x"][-2:], chart["notes"][-2:]) == ([3, 4], ["1,000 cases", "1,003 cases"])
    assert 2 not in chart["x"]
    assert [(name, means[-1]) for name, means in chart["series"]] == [
        ("Model", 0.302),
        ("Popularity", 0.151),
        ("Own items", 0.2),
    ]
    assert [margins[-1] for margins in chart["margins"]] == [0.02, 0.01, 0.01]


def test_first_visits_are_compared_with_popularity(shop, shop_api):
    estimates = {
        "model": {"mean": 0.25, "margin": 0.02},
        "popular": {"mean": 0.125, "margin": 0.01},
    }
    check = build_validation_metrics(1000, 0.3, 0.02) | {"first_visit": {"cases": 300, **estimates}}
    republish_model(shop, check=check)
    response = shop_api.get("/dashboard/models?group=first_visit")
    assert "0.250 ± 0.020 0.125 ± 0.010 popularity 300 cases" in extract_run_row(response, 2)
    series = extract_charts(response)[0]["series"]
    assert [(name, means[-1]) for name, means in series] == [("Model", 0.25), ("Popularity", 0.125)]


def test_first_release_metrics_are_listed_but_not_charted(shop, shop_api):
    for cases, ndcg in ((800, 0.4), (1, 0.0), (0, None)):
        republish_model(
            shop, **{"held_out": cases, "ndcg@10": ndcg, "popular_ndcg@10": ndcg and 0.1}
        )
    response = shop_api.get("/dashboard/models")
    assert "0.400 0.100 popularity 800 cases" in extract_run_row(response, 2)
    assert "1 case: too few to tell" in extract_run_row(response, 3)
    assert "Too few events to check it on." in extract_run_row(response, 4)
    assert not any(
        2 in chart["x"] for chart in extract_charts(response) if chart["x_label"] == "Version"
    )
