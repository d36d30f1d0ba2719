import numpy as np
import pandas as pd

import pgcn
from pgcn.files.importing import import_events, import_users
from pgcn.files.rows import ImportReport
from pgcn.library.inputs import MemoryStore
from pgcn.model.data.contexts import encode_contexts
from pgcn.store.dataset_loader import load_dataset
from tests.shop import build_shop_events

EVENTS = pd.DataFrame(build_shop_events(40)).sort_values("user_id", kind="stable")
EVENTS["type"] = ["view", "view", "impression"] * 80
EVENTS["context.floor"] = [1, None, 2, 3] * 60
USERS = pd.DataFrame({"user_id": ["user-1", "newcomer"], "lang": ["de", "fr"]})
FIELDS = ["context.floor", "user.lang"]


def test_the_library_and_a_store_give_the_same_contexts(store):
    import_events(store, pgcn.source(EVENTS), ImportReport())
    import_users(store, pgcn.source(USERS), ImportReport())
    datasets = (
        load_dataset(store).log,
        MemoryStore.read(EVENTS, None, False, USERS).build_dataset()[0],
    )
    assert [dataset.contexts.fields for dataset in datasets] == [FIELDS] * 2
    assert np.array_equal(*(d.contexts.values[d.events.context] for d in datasets))


def test_a_saved_model_keeps_contexts_and_attributes(tmp_path):
    model = pgcn.fit(EVENTS, users=USERS, epochs=1)
    model.save(tmp_path / "model")
    loaded = pgcn.load(tmp_path / "model")
    options = {"context": {"floor": np.int64(2)}, "at": "2024-01-01"}
    assert loaded.recommend("user-1", **options) == model.recommend("user-1", **options)
    loaded.placements["de"] = {"filter": "user.lang = 'de'", "exclude": ["tea-1"]}
    options = {"placement": "de", "filter": "item_id IN ('tea-1', 'tea-2', 'tea-4')"}
    table = loaded.recommend_all(users=["newcomer", "user-1"], exclude="tea-2,x", **options)
    assert (table["user_id"].to_pylist(), table["item_id"].to_pylist()) == (["user-1"], ["tea-4"])
    assert [len(loaded.popular(user_id=user, **options)) for user in ("user-1", "user-2")] == [2, 0]
    assert loaded._source.histories.contexts.fields == FIELDS
    found = loaded._source.read_contexts(["newcomer"], {"floor": "2"}, FIELDS)
    assert np.array_equal(found, encode_contexts(FIELDS, [{"context.floor": 2, "user.lang": "fr"}]))


def test_evaluation_takes_users_and_a_test_set_with_context():
    is_later = EVENTS["timestamp"] > EVENTS["timestamp"].quantile(0.8)
    training = EVENTS[~is_later].drop(columns="context.floor")
    assert pgcn.evaluate(training, users=USERS, test=EVENTS[is_later], epochs=1)["ndcg@10"] > 0
