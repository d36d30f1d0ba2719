from tests.shop import build_shop_items

VARIANTS = [{"name": "control", "options": {"strategy": "popular"}}, {"name": "model"}]


def parse_success(reply):
    assert reply.is_success, reply.text
    return reply.json() if reply.content else None


class ShopClient:
    """The API calls of a shop that uses placements and experiments."""

    def __init__(self, http):
        self.http = http

    def set_up_shop(self):
        """Create 20 items and the placement `home`."""
        items = [item | {"attributes": {"price": 5}} for item in build_shop_items()[:20]]
        parse_success(self.http.put("/items", json=items))
        parse_success(self.http.put("/placements/home", json={"k": 4}))
        return self

    def start_experiment(self, name="test", variants=VARIANTS, **config):
        body = {"placement": "home", "variants": variants, **config}
        return self.http.put(f"/experiments/{name}", json=body)

    def get_list(self, user_id, **options):
        query = {"placement": "home", **options}
        return parse_success(self.http.get(f"/users/{user_id}/recommendations", params=query))

    def send_event(self, user_id, item_id, type, **fields):
        event = {"user_id": user_id, "item_id": item_id, "type": type, **fields}
        return parse_success(self.http.post("/interactions", json=[event]))

    def send_click(self, user_id, shown, position=1, type="view", **fields):
        item_id = shown["items"][position - 1]["item_id"]
        self.send_event(
            user_id, item_id, type, recommendation_id=shown["recommendation_id"], **fields
        )
        return item_id

    def merge_users(self, source, target):
        parse_success(self.http.post(f"/users/{target}/merge", json={"from_user_id": source}))

    def get_report(self, placement="home"):
        return parse_success(self.http.get(f"/placements/{placement}/report"))

    def get_placement_totals(self, placement="home"):
        report = self.get_report(placement)
        return report["clicks"], report["purchases"], report["revenue"]

    def get_experiment(self, name="test"):
        return parse_success(self.http.get(f"/experiments/{name}"))

    def get_variant_totals(self, *metrics):
        """Return `metrics` by variant name, for the variants that have users."""
        variants = self.get_experiment()["variants"]
        return {v["name"]: tuple(v[name] for name in metrics) for v in variants if v["users"]}
