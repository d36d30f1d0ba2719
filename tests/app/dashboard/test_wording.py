import re

from pgcn.dashboard import wording
from pgcn.options import SavedOptions


def test_every_option_is_described_without_json():
    defaults = SavedOptions().model_dump(mode="json")
    descriptions = wording.describe_options(defaults)
    assert "Caps: none" in descriptions
    assert not re.search(r"[_{}\[\]]|null|None|true|false", " ".join(descriptions))
    assert wording.describe_changes({}, defaults) == []


def test_changes_name_items_by_title():
    pins = [{"item_id": "a", "position": 2, "ends_at": "2030-01-02T03:04:00+01:00"}]
    after = {"pin": pins, "min_score": 6.76e-05}
    assert wording.describe_changes({"max_per": {"brand": 1}}, after, {"a": "Mug"}) == [
        ("Caps", "at most 1 for each brand", "none"),
        ("Pins", "none", "Mug at position 2 until 2 Jan 2030, 02:04 UTC"),
        ("Lowest score", "none", "0.0068%"),
    ]
