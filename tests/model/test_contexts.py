from dataclasses import replace

import numpy as np
import pytest

from pgcn.model.data import contexts
from pgcn.model.data.contexts import MAX_FIELDS, encode_contexts, hash_value, merge_context
from pgcn.model.data.dataset import EventColumns, build_dataset
from pgcn.model.ranking.memory_source import MemoryDataSource, UserHistories


def build_with_contexts(rows):
    """Each row is a user id, a time and a merged context."""
    users, times, merged = zip(*rows, strict=True)
    empty = [None] * len(rows)
    page = EventColumns(users, ["item"] * len(rows), ["view"] * len(rows), times, empty, empty)
    dataset, user_ids = build_dataset([page], [])
    return dataset.attach_contexts(lambda indices: [merged[i] for i in indices]), user_ids


@pytest.mark.parametrize(
    "spellings", [("42", 42, 42.0, " 42.0"), ("true", True, "TRUE"), ("Zürich ", "ZÜRICH")]
)
def test_a_cell_hashes_as_its_json_value_does(spellings):
    assert len({hash_value.__wrapped__(value) for value in spellings}) == 1


def test_distinct_values_have_distinct_positive_hashes():
    hashes = {hash_value(value) for value in (0, 1, 1.5, "de", "nan", 2**60, 2**60 + 1)}
    assert len(hashes) == 7
    assert min(hashes) > 0 == hash_value(" ")


def test_only_the_newest_events_by_time_have_a_row(monkeypatch):
    monkeypatch.setattr(contexts, "MAX_CONTEXT_EVENTS", 3)
    rows = [("ann", time, {"context.step": time}) for time in (5, 1, 4, 2)]
    dataset, _ = build_with_contexts([*rows, ("bob", 3, {})])
    assert dataset.contexts.values.shape == (4, 1)
    values = dataset.contexts.values[dataset.events.context, 0]
    assert values.tolist() == [hash_value(5), 0, hash_value(4), 0, 0]
    assert dataset.events.take(slice(2, None)).context.tolist() == [2, 0, 0]


def test_one_user_cannot_displace_a_field():
    crawler = [("crawler", time, {f"context.a{n}": 1 for n in range(30)}) for time in range(50)]
    dataset, _ = build_with_contexts([*crawler, *((u, 0, {"user.lang": "de"}) for u in "ab")])
    assert len(dataset.contexts.fields) == MAX_FIELDS
    assert "user.lang" in dataset.contexts.fields


def test_a_range_has_the_context_of_its_target_and_a_user_that_of_the_request():
    rows = [
        (user, time, {"context.city": f"{user}{time}"}) for time in (1, 2) for user in ("a", "b")
    ]
    dataset, user_ids = build_with_contexts(rows)
    histories, fields = UserHistories.from_dataset(dataset), ["user.lang", "context.city"]
    ranges = MemoryDataSource.from_ranges(histories, np.array([0, 0, 2, 2]), np.array([1, 2, 2, 4]))
    expected = [{"context.city": "a2"}, {}, {"context.city": "b1"}, {}, {}]
    found = ranges.read_contexts(["0", "1", "2", "3", ""], None, fields)
    assert np.array_equal(found, encode_contexts(fields, expected))

    users = replace(
        ranges, user_ids=user_ids, has_targets=False, user_attributes={"a": {"lang": "de"}}
    )
    expected = [merge_context({"city": "Bern"}, given) for given in ({"lang": "de"}, None)]
    found = users.read_contexts(["a", "b"], {"city": "Bern"}, fields)
    assert np.array_equal(found, encode_contexts(fields, expected))
    assert (found > 0).tolist() == [[True, True], [False, True]]
