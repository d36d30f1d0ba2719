import json
import pickle
from collections import defaultdict

import pandas as pd
import pytest

import pgcn
from tests.shop import START_TIME, build_shop_events

SETTINGS = {"recipe": "pgcn-c", "layers": 1, "epochs": 2}
EVENTS = pd.DataFrame(build_shop_events(40))
# The boundary is after the third of user-30's six events.
TRAINING, TEST = EVENTS[:183], EVENTS[183:]
ITEMS_BY_USER = EVENTS.groupby("user_id")["item_id"].agg(list)


def recommend_next_item(user_id, history, k):
    return [ITEMS_BY_USER[user_id][len(history)]]


def recommend_next_item_third(user_id, history, k):
    return ["missing-1", "missing-2", *recommend_next_item(user_id, history, k)]


BASELINES = {"first": recommend_next_item, "third": recommend_next_item_third}


def record_calls(events, test):
    """Return the history of each call of a baseline by user, and the report's rows for it."""
    histories = defaultdict(list)

    def recommend(user_id, history, k):
        histories[user_id].append(history)
        return ["tea-0"] * ("tea-0" not in history)

    report = pgcn.evaluate(events, test=test, baselines={"mine": recommend}, **SETTINGS)
    return histories, report.cases.to_pandas().query("method == 'mine'")


@pytest.mark.parametrize(
    "arguments",
    [
        {"events": TRAINING, "test": TEST},
        *({"events": EVENTS, "split": split} for split in ("replay", "last", "time")),
    ],
    ids=lambda arguments: arguments.get("split", "test"),
)
def test_report_has_baselines_differences_and_matching_rows(arguments):
    report = pgcn.evaluate(**arguments, baselines=BASELINES, **SETTINGS)
    methods = report["methods"]
    assert report["split"] == arguments.get("split", "test")
    assert list(methods)[-4:] == ["popular", "own, then following", "first", "third"]
    assert [methods[name]["unseen"]["ndcg@10"] for name in BASELINES] == [1, 0.5]
    assert "ndcg@10_difference" not in methods["pgcn-c"]["unseen"]

    rows_by_method = report.cases.to_pandas().groupby(["method", "group"])
    assert len(rows_by_method) == 2 * len(methods)
    for (method, group), rows in rows_by_method:
        figures = methods[method][group]
        assert len(rows) == figures["cases"]
        is_per_user = report["split"] in ("last", "time")
        for metric in ("hr@5", "ndcg@10"):
            mean = rows.groupby("user_id" if is_per_user else "case")[metric].mean().mean()
            assert mean == pytest.approx(figures[metric])
            if method != "pgcn-c":
                expected_difference = methods["pgcn-c"][group][metric] - mean
                assert figures[f"{metric}_difference"] == pytest.approx(expected_difference)
                assert 0 <= figures[f"{metric}_difference_margin"] < 1
    for row in rows_by_method.get_group(("third", "unseen")).itertuples():
        assert list(row.targets) == [ITEMS_BY_USER[row.user_id][row.history_length]]
        assert row.rank == 3
    assert json.loads(json.dumps(report)) == report
    assert pickle.loads(pickle.dumps(report)).cases == report.cases


def test_every_test_event_is_a_case_with_only_earlier_events_as_history(monkeypatch):
    monkeypatch.setattr("pgcn.model.evaluation.replay.MAX_QUERIES", 10)
    histories, rows = record_calls(TRAINING, TEST.sample(frac=1, random_state=0))
    for user_id, items in ITEMS_BY_USER[TEST["user_id"].unique()].items():
        first_length = 3 if user_id == "user-30" else 0
        assert histories[user_id] == [items[:length] for length in range(first_length, 6)]
    timestamps = rows.query("group == 'all'")["timestamp"]
    assert [timestamp.timestamp() for timestamp in timestamps] == list(TEST["timestamp"])


def test_test_events_do_not_leak_into_training():
    test = pd.DataFrame(
        {"user_id": f"user-{user}", "item_id": "new", "timestamp": START_TIME + 10**6}
        for user in range(40)
    )
    report = pgcn.evaluate(EVENTS, test=test, epochs=2)
    assert report["cases"] == 40
    assert [groups["all"]["hr@20"] for groups in report["methods"].values()] == [0, 0, 0]


@pytest.mark.parametrize("delay", [0, 60])
def test_order_that_spans_the_boundary_is_divided(delay):
    def build_order(item_ids, timestamp):
        columns = {"user_id": "ann", "item_id": item_ids, "timestamp": timestamp}
        return pd.DataFrame(columns | {"type": "purchase", "order_id": "order-1"})

    boundary = START_TIME + 10**6
    events = pd.concat([EVENTS.assign(type="view"), build_order(["tea-1", "tea-2"], boundary)])
    histories, rows = record_calls(events, build_order(["tea-2", "tea-3"], boundary + delay))
    assert histories == {"ann": [["tea-1", "tea-2"]]}
    # With no delay, the line of tea-2 is the same event in both tables.
    expected_all = ["tea-2", "tea-3"] if delay else ["tea-3"]
    assert list(map(list, rows["targets"])) == [["tea-3"], expected_all]


def test_test_set_of_repeats_has_no_unseen_group():
    report = pgcn.evaluate(EVENTS, test=EVENTS[:6].assign(timestamp=START_TIME + 10**6), **SETTINGS)
    assert (report["group"], report["new"], report["cases"]) == ("all", None, 1)
    assert set(report.cases["group"].to_pylist()) == {"all"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"test": EVENTS[100:]}, "test: starts at 2023-11-15 02:44:00.*before events ends at"),
        ({"test": TEST.assign(type="impression")}, "test: has no events"),
        ({"test": TEST[:0]}, "test"),
        ({"test": TEST.assign(type="dislike")}, "test: none of its events is positive"),
        ({"test": TRAINING[-1:]}, "test: none of its events is positive"),
        ({"test": TEST.drop(columns="item_id")}, "the table of test events"),
        ({"test": TEST, "split": "last"}, "test: cannot be combined"),
        ({"test": TEST, "negatives": 9}, "test: cannot be combined"),
        ({"baselines": BASELINES, "negatives": 9}, "negatives: cannot be combined"),
        ({"baselines": recommend_next_item}, "baselines: must map names to functions"),
        ({"baselines": {"mine": ["tea-1"]}}, "baselines: must map names to functions"),
        ({"baselines": {1: recommend_next_item}}, "baselines: must map names to functions"),
        ({"baselines": {"popular": recommend_next_item}}, "'popular' belongs to a built-in"),
        ({"baselines": {"live": recommend_next_item}, "split": "last"}, "'live' belongs to"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    with pytest.raises(pgcn.UserError, match=message):
        pgcn.evaluate(TRAINING, **arguments)


def test_baseline_exception_is_the_cause_of_the_error():
    def recommend(user_id, history, k):
        yield {}[user_id]

    with pytest.raises(pgcn.UserError, match=r"'mine' failed for the user 'user-0'") as error:
        pgcn.evaluate(EVENTS, split="last", baselines={"mine": recommend})
    assert isinstance(error.value.__cause__, KeyError)


def test_baseline_with_no_known_item_scores_zero_with_a_warning():
    baselines = {"mine": lambda user_id, history, k: [1, 2]}
    with pytest.warns(UserWarning, match="'mine' returned no known item id"):
        report = pgcn.evaluate(TRAINING, test=TEST, baselines=baselines, **SETTINGS)
    assert report["methods"]["mine"]["unseen"]["ndcg@10_difference"] == report["ndcg@10"]
