import re
from contextlib import ExitStack

import pytest
from fastapi.testclient import TestClient

from pgcn.model.recipes import build_config
from pgcn.model.training.run import train_model
from pgcn.settings import Settings
from pgcn.store.database import Store
from pgcn.store.dataset_loader import load_dataset
from pgcn.web import create_app
from tests.postgres import Cluster, find_binaries
from tests.processes import Installation
from tests.shop import add_events, build_shop_events, train_and_publish

_EVENT_WRITE_PATTERN = re.compile(r"(POST|DELETE) /(interactions|users|v1)")


@pytest.fixture(scope="session")
def postgres():
    if not (binaries := find_binaries()):
        pytest.skip("PostgreSQL is not installed")
    with Cluster(binaries) as cluster:
        yield cluster


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/pgcn.db"
    return request.getfixturevalue("postgres").reset_database()


@pytest.fixture
def settings(database_url, tmp_path):
    return Settings(_env_file=None, database_url=database_url, cache_dir=tmp_path / "cache")


@pytest.fixture
def store(database_url):
    store = Store(database_url)
    store.migrate()
    yield store
    store.close()


@pytest.fixture
def start_api(store, settings):
    """A function that starts the API in this process, with keywords overriding `settings`.

    Each event write refreshes popularity before returning, so that compared lists are stable.
    """
    with ExitStack() as stack:

        def start_client(**overrides):
            app = create_app(Settings(_env_file=None, **settings.model_dump() | overrides))

            def refresh_after_write(response):
                request_line = f"{response.request.method} {response.url.path}"
                if response.is_success and _EVENT_WRITE_PATTERN.match(request_line):
                    app.service.recommender.catch_up()

            client = TestClient(app, base_url="http://localhost")
            client.event_hooks["response"].append(refresh_after_write)
            return stack.enter_context(client)

        yield start_client


@pytest.fixture
def api(start_api):
    return start_api()


@pytest.fixture
def pgcn(database_url, tmp_path):
    with Installation(tmp_path, database_url) as installation:
        yield installation


@pytest.fixture(scope="session")
def shop_model(tmp_path_factory):
    """The model of the test shop, trained once."""
    store = Store(f"sqlite:///{tmp_path_factory.mktemp('shop')}/pgcn.db")
    store.migrate()
    add_events(store, build_shop_events())
    return train_model(load_dataset(store).log, build_config())


@pytest.fixture
def shop(store, settings, shop_model, monkeypatch):
    """A store with the test shop's events, and its model published as version 1."""
    add_events(store, build_shop_events())
    with monkeypatch.context() as patch:
        patch.setattr("pgcn.training.run.train_model", lambda *_: shop_model)
        train_and_publish(store, settings)
    return store


@pytest.fixture
def shop_api(shop, start_api):
    return start_api()


@pytest.fixture(scope="session")
def clients_directory(pytestconfig):
    """The directory in which third-party client libraries are installed."""
    directory = pytestconfig.rootpath / "build" / "clients"
    if not (directory / "installed").exists():
        pytest.skip("`make build/clients/installed` has not been run")
    return directory
