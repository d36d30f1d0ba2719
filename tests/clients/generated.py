"""A shop's program on the client that openapi-python-client generates. Takes the server's URL."""

import sys

from pgcn_client import AuthenticatedClient, models
from pgcn_client.api.catalogue import change_item, get_item, put_items
from pgcn_client.api.events import record_interactions
from pgcn_client.api.lists import popular_items, recommend, recommend_for_user, similar_items
from pgcn_client.api.models import list_models, pin_model
from pgcn_client.api.users import erase_user, list_interactions, merge_user

client = AuthenticatedClient(sys.argv[1], "secret", raise_on_unexpected_status=True)
USER, ITEM = "ann/ü 100%", "a/b%2F?c"


def call_route(route, *arguments, status=200, **options):
    response = route.sync_detailed(*arguments, client=options.pop("client", client), **options)
    assert response.status_code == status, response.content
    return response.parsed


def get_item_ids(item_list):
    return [item.item_id for item in item_list.items]


event = models.EventFields(USER, ITEM, type_="cart", timestamp=1772359200, event_id="e")
assert call_route(record_interactions, body=event, status=201).accepted == 1
receipt = call_route(
    record_interactions, body=[event, models.EventFields(USER, "tea-1")], status=201
)
assert (receipt.accepted, receipt.duplicates) == (1, 1)
assert [each.item_id for each in call_route(list_interactions, USER).interactions] == [
    "tea-1",
    ITEM,
]

assert call_route(put_items, body=[models.ItemFields(ITEM, title="Kettle")]).upserted == 1
assert (
    call_route(change_item, ITEM, body=models.ItemChange(categories=["kitchen"])).title == "Kettle"
)
assert get_item_ids(call_route(popular_items, category=["kitchen"])) == [ITEM]

assert len(get_item_ids(call_route(recommend_for_user, USER))) == 10
assert call_route(recommend_for_user, USER, k=1, explain=True).items[0].because
assert len(get_item_ids(call_route(similar_items, "tea-1", k=3))) == 3
# More than the default `k`, and one of them seen.
candidates = [f"tea-{number}" for number in range(12)]
query = models.RecommendationQuery(user_id=USER, candidates=candidates)
assert sorted(get_item_ids(call_route(recommend, body=query))) == sorted(candidates)

assert call_route(list_models).serving_version == call_route(pin_model, 1).pinned_version == 1

unauthorized_client = AuthenticatedClient(sys.argv[1], "wrong")
assert "key" in call_route(popular_items, client=unauthorized_client, status=401).detail
assert call_route(get_item, "none", status=404).detail
assert call_route(popular_items, k=0, status=422).field == "k"
conflicting_event = models.EventFields(USER, "other", event_id="e")
assert call_route(record_interactions, body=[conflicting_event], status=409).index == 0

assert call_route(merge_user, "bob", body=models.MergeSource(USER)).moved == 2
assert call_route(erase_user, "bob").erased == 2
