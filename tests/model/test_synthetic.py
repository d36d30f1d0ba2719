import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pgcn.model.data.synthetic import END, SPAN, generate_shop


@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 200), st.integers(0, 40))
def test_generated_dataset_has_the_requested_size(users, items, count, categories):
    dataset = generate_shop(users, items, count, categories=categories)
    events = dataset.events
    assert (len(events), len(dataset.items)) == (count, items)
    assert ((events.item >= 0) & (events.item < items) & (events.user < users)).all()
    assert (np.diff(events.time, prepend=END - SPAN, append=END) >= 0).all()


def test_generated_dataset_is_deterministic_and_long_tailed():
    events, again = (generate_shop(2000, 1000, 20_000, seed=5).events for _ in range(2))
    assert np.array_equal(events.item, again.item)
    for counts in (np.bincount(events.item), np.bincount(events.user)):
        assert counts.max() > 10 * np.median(counts)
    views, carts, purchases = np.bincount(events.type)
    assert views > carts > purchases > 0
