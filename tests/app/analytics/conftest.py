import pytest

from pgcn import times
from tests.app.analytics.helpers import ShopClient


@pytest.fixture
def shop_client(api):
    return ShopClient(api).set_up_shop()


@pytest.fixture
def advance_days(monkeypatch):
    """Return a function that advances this process's clock by some days."""

    def advance(days):
        previous_now = times.now
        monkeypatch.setattr(times, "now", lambda: previous_now() + int(days * times.DAY))

    return advance
