from contextlib import closing

import pytest

from pgcn.api import sessions
from pgcn.store.database import Store


def sign_in(api, key):
    return api.post("/dashboard/session", headers={"Authorization": f"Bearer {key}"})


@pytest.fixture
def protected_api(start_api):
    return start_api(api_key="shop-key", admin_key="admin-key")


def test_every_page_requires_key(protected_api):
    for view in ("models", "explorer", "user?id=a", "item?id=a", "playground", "imports"):
        response = protected_api.get(f"/dashboard/{view}")
        assert (response.status_code, "Admin key" in response.text) == (401, True)
    assert protected_api.get("/").headers["www-authenticate"] == "Bearer"
    assert protected_api.get("/docs").status_code == 200


def test_only_the_admin_key_starts_a_session(protected_api):
    assert sign_in(protected_api, "wrong").status_code == 401
    assert sign_in(protected_api, "shop-key").status_code == 403
    cookie = sign_in(protected_api, "admin-key").headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert "SameSite=strict" in cookie
    assert "admin-key" not in cookie
    assert protected_api.get("/").status_code == 200
    assert protected_api.post("/dashboard/session").status_code == 403  # It cannot renew itself.
    assert (
        protected_api.post("/models", headers={"Origin": "http://localhost:9"}).status_code == 403
    )
    protected_api.delete("/dashboard/session")
    assert protected_api.get("/").status_code == 401


def get_status(api, name, value):
    return api.get("/models", headers={"Cookie": f"{name}={value}"}).status_code


def test_an_expired_altered_or_foreign_session_is_refused(protected_api, store, monkeypatch):
    name, value = sessions.create_session(store, b"admin-key")
    foreign = sessions.create_session(store, b"shop-key")
    monkeypatch.setattr(sessions, "LIFETIME_SECONDS", -1)
    expired = sessions.create_session(store, b"admin-key")
    assert get_status(protected_api, name, value) == 200
    invalid = [expired, foreign, (name, f"9{value}"), (name, ""), (foreign[0], value)]
    assert {get_status(protected_api, *cookie) for cookie in invalid} == {401}


def test_sign_out_revokes_one_session_on_every_replica(protected_api, start_api):
    replica = start_api(admin_key="admin-key")
    [copied_cookie] = sign_in(protected_api, "admin-key").cookies.items()
    sign_in(replica, "admin-key")
    assert get_status(replica, *copied_cookie) == 200
    protected_api.delete("/dashboard/session")
    assert not protected_api.cookies
    assert [get_status(api, *copied_cookie) for api in (protected_api, replica)] == [401, 401]
    assert replica.get("/models").status_code == 200


def test_a_second_sign_in_revokes_the_first_session(protected_api):
    [first_cookie] = sign_in(protected_api, "admin-key").cookies.items()
    sign_in(protected_api, "admin-key")
    assert (len(protected_api.cookies), get_status(protected_api, *first_cookie)) == (1, 401)


def test_two_shops_with_one_host_and_key_have_separate_sessions(protected_api, start_api, tmp_path):
    database_url = f"sqlite:///{tmp_path}/other.db"
    with closing(Store(database_url)) as other_store:
        other_store.migrate()
    other = start_api(admin_key="admin-key", database_url=database_url)
    other.cookies = protected_api.cookies.jar

    def get_statuses():
        return [api.get("/models").status_code for api in (protected_api, other)]

    sign_in(protected_api, "admin-key")
    assert get_statuses() == [200, 401]
    sign_in(other, "admin-key")
    assert get_statuses() == [200, 200]
    protected_api.delete("/dashboard/session")
    assert get_statuses() == [401, 200]
