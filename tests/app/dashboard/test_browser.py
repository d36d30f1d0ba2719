import re
import shutil
from collections import Counter
from contextlib import contextmanager
from importlib.resources import files
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

from pgcn.model.ranking.filter_language import parse_filter
from pgcn.store.analytics import experiments
from tests.app.dashboard.helpers import ORDERS, build_validation_metrics, republish_model
from tests.shop import START_TIME, add_events, build_priced_items, build_shop_items

KEY = "clé-secrète"
MARKUP = "\"'><script>document.title='run'</script><img src=x>/?&#"
CHROMIUM_ARGUMENTS = (
    "--disable-background-networking --disable-component-update --disable-sync --no-first-run"
)
TIMEOUT_MS = 30_000
STATIC_DIRECTORY = files("pgcn.dashboard") / "static"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGUMENTS.split())


@pytest.fixture
def open_page(browser, pgcn):
    """Opens a page of a new server. Script errors, CSP violations and external requests fail."""
    errors = []

    def start_page(**settings):
        server = pgcn.serve("--no-trainer", **settings)
        page = pgcn.enter_context(browser.new_context(base_url=server.url)).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security" in line.text and errors.append(line))
        allowed_prefixes = (
            server.url,
            server.url.replace("127.0.0.1", "localhost"),
            "data:",
            f"blob:{server.url}",
        )
        page.on(
            "request",
            lambda request: request.url.startswith(allowed_prefixes) or errors.append(request),
        )
        return page, server.http

    yield start_page
    assert not errors


@contextmanager
def hold_requests(page, pattern):
    """Delay the browser's requests that match `pattern` until the block exits."""
    pending_routes = []
    page.route(pattern, lambda route: pending_routes.append(route))
    yield pending_routes
    page.unroute_all(behavior="ignoreErrors")


def get_history_ids(page):
    return page.locator("#visit [data-item]").evaluate_all("all => all.map(e => e.dataset.item)")


def test_playground_supports_keyboard_and_rapid_clicks(open_page, shop):
    page, http = open_page()
    http.put("/items", json=build_shop_items())
    page.goto("/dashboard/playground")
    page.get_by_label("Find an item").fill("toys no. 3")
    expect(page.locator("#catalog li")).to_have_count(2)
    page.locator("#catalog li a", has_text="Toys no. 3").press("Enter")
    first = page.locator("[data-product]").first
    expect(first).to_contain_text("because of Toys no. 3")
    expect(page.locator("#catalog :focus")).to_contain_text("Toys no. 3")

    chosen = first.get_attribute("data-product")
    first.locator("a").press("Enter")
    expect(page.locator("#visit [data-item]")).to_have_count(2)
    expect(page.locator(f"[data-product='{chosen}']")).to_have_count(0)
    page.go_back()
    expect(first).to_have_attribute("data-product", chosen)
    page.get_by_label("Forget Toys no. 3").press("Enter")
    expect(page.locator("#recommendations h2")).to_have_text("Popular with everyone")

    products = page.locator("[data-product] a").all()[:3]
    clicked = [product.get_attribute("data-add") for product in products]
    with hold_requests(page, "**/dashboard/playground*"):
        for product in products:
            product.dblclick()
        page.locator("#category-1").click()
    expect(page.locator("#category-1")).to_have_attribute("aria-current", "true")
    assert get_history_ids(page) == clicked
    with hold_requests(page, "**/dashboard/playground*"):
        page.locator("#remove-1").click()
        page.locator("#remove-3").click()
    expect(page.locator("#visit [data-item]")).to_have_count(1)
    assert get_history_ids(page) == [clicked[1]]


def test_markup_is_escaped_and_pages_fit_phone_viewport(open_page, shop):
    add_events(shop, [{"user_id": MARKUP, "item_id": MARKUP, "type": MARKUP}])
    page, http = open_page()
    item = {"title": MARKUP * 9, "categories": [MARKUP], "attributes": {"emoji": "<img>"}}
    http.put("/items", json=[{"item_id": item_id, **item} for item_id in (MARKUP, "tea-2")])
    page.set_viewport_size({"width": 360, "height": 700})
    views = ("explorer?q=", "user?id=", "item?id=", "playground?item=tea-1&item=")
    for url in (
        "/dashboard/item?id=tea-1",
        *(f"/dashboard/{v}{quote(MARKUP)}" for v in views),
        "/",
    ):
        assert page.goto(url).ok
        expect(page.locator("main")).to_contain_text(MARKUP)
        expect(page.locator("main script, main img")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, url
    expect(page.locator(".u-legend")).to_contain_text(MARKUP)
    expect(page.locator("main script, main img")).to_have_count(0)

    page.goto("/dashboard/item?id=tea-1")
    boxes = [link.bounding_box() for link in page.locator(".neighbourhood a:visible").all()]
    assert len(boxes) >= 5
    assert all(0 <= box["x"] <= 360 - box["width"] for box in boxes)

    page.goto("/docs")
    expect(page.locator(".opblock").first).to_contain_text("/interactions")


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_models_page_fits_each_viewport(open_page, shop):
    check = build_validation_metrics(500, 0.3, 0.02)
    republish_model(shop, check=check | {"first_visit": check["new"]})
    page, _ = open_page()
    for width in (360, 870, 1210):
        page.set_viewport_size({"width": width, "height": 700})
        page.goto("/dashboard/models")
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator("#show-2").bounding_box()["height"] < 30


def test_sign_in_pin_and_train(open_page, shop):
    for _ in range(3):
        republish_model(shop, check=build_validation_metrics(500, 0.3, 0.02))
    page, _ = open_page(admin_key=KEY)
    page.goto("/dashboard/models")
    for key, expected_text in (
        ("wrong", "That is not the admin key."),
        (KEY, "Quality by version"),
    ):
        page.get_by_label("Admin key").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_text(expected_text)).to_be_visible()
    expect(page.locator("canvas")).to_have_count(2)
    page.get_by_label("Pin model 1").press("Enter")
    expect(page.locator("#pinned")).to_contain_text("Model 1 is pinned")
    page.keyboard.press("Enter")
    expect(page.locator("#pinned")).to_be_hidden()

    # The second click of a double click comes after the page has answered the first.
    calls = []
    page.on("request", lambda request: request.method == "GET" or calls.append(request.url))
    button = page.locator("#pin-3")
    button.hover()
    initial_box = button.bounding_box()
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        expect(page.locator("#pinned")).to_contain_text("Model 3 is pinned")
        assert button.bounding_box() == initial_box
    page.get_by_text("Train now").click()
    expect(page.locator("#training")).to_contain_text("as soon as a trainer starts")
    assert [call.partition("/models")[2] for call in calls] == ["/3/pin", ""]
    page.get_by_text("Sign out").click()
    expect(page.get_by_label("Admin key")).to_be_visible()


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_errors_are_displayed_and_charts_support_keyboard(open_page, shop):
    republish_model(shop, check=build_validation_metrics(500, 0.3, 0.02))
    page, http = open_page()
    page.clock.install()
    page.goto("/dashboard/models")
    page.locator("#quality").press("End")
    expect(page.locator("#announcement")).to_contain_text("2 (500 cases); Model: 0.300 ± 0.020")

    page.route("**/models/1/pin", lambda route: route.fulfill(status=502, body="<h1>Proxy</h1>"))
    page.get_by_label("Pin model 1").click()
    expect(page.locator("#action-error")).to_have_text("The service answers with error 502.")
    http.post("/models/2/pin")
    expect(page.locator("#pinned")).to_contain_text("Model 2 is pinned")
    expect(page.locator("#action-error")).to_be_visible()
    page.get_by_label("Dismiss this message").click()
    expect(page.locator("#action-error")).to_be_hidden()

    with hold_requests(page, "**/dashboard/models"):
        page.clock.run_for(8000)
        expect(page.locator("#connection-error")).to_contain_text(
            "does not answer. This page is as of"
        )
    expect(page.locator("#connection-error")).to_be_hidden()

    page.goto("/")
    for key in ("ArrowLeft", "ArrowLeft"):
        page.locator("#events").press(key)
    expected_pattern = re.compile(r"Nov 15, 2023.*view\D*516")
    expect(page.locator("#announcement")).to_contain_text(expected_pattern)
    http.post(
        "/interactions",
        json={"user_id": "a", "item_id": "b", "type": "cart", "timestamp": START_TIME},
    )
    expect(page.locator(".u-legend")).to_contain_text("cart")
    expect(page.locator("#events:focus .u-legend")).to_contain_text(expected_pattern)


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_empty_overview_imports_file(open_page, tmp_path):
    page, http = open_page()
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto("/")
    (file := tmp_path / "orders.csv").write_text(ORDERS)
    page.get_by_label("File", exact=True).set_input_files(file)
    expect(page.locator("#result")).to_contain_text("1 bad row")
    page.get_by_label("Set bad rows aside").press("Space")
    page.get_by_role("button", name="Import 2 events").wait_for()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_role("button", name="Import 2 events").press("Enter")
    expect(page.locator("#result:focus")).to_contain_text("Imported 2 events")
    expect(page.locator("#lists")).to_contain_text("<b>mug</b>")
    with page.expect_download() as download:
        page.get_by_text("Download the bad rows").press("Enter")
    assert "bob" in download.value.path().read_text()

    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_label("Undo import 1").press("Enter")
    expect(page.locator("#result")).to_contain_text("taken back")
    expect(page.locator("#activity")).to_contain_text("The store is empty")
    assert http.get("/users/ann/interactions").json()["interactions"] == []


def test_an_experiment_is_started_and_its_winner_adopted_by_keyboard(open_page, store):
    page, http = open_page()
    confirmations = []
    page.on("dialog", lambda dialog: confirmations.append(dialog.message) or dialog.accept())
    http.put("/items", json=build_shop_items())
    pins = [{"item_id": "tea-1", "position": 1}]
    http.put("/placements/home", json={"k": 3, "exclude_seen": False, "pin": pins})
    http.put("/placements/longer", json={"k": 5})
    page.goto("/dashboard/experiments?placement=home")
    page.get_by_label("Name").fill(MARKUP)
    for typed in ("home", "Conversion", "Best", "", ""):
        page.keyboard.press("Tab")
        page.keyboard.type(typed)
    for key in ("Shift+Tab", "End", "Tab"):  # The last challenger is like "longer".
        page.keyboard.press(key)
    expect(page.locator("#variants")).to_contain_text("Items: 5, instead of 3")
    expect(page.locator("#variants ol li")).to_have_count(8)
    page.keyboard.press("Enter")
    expect(page.locator("#experiments h2")).to_contain_text(MARKUP)
    expect(page.locator(".experiment-summary")).to_contain_text("Too few users have bought")

    with store.write() as connection:
        counts = {(1, 0): Counter(users=900, buyers=30), (1, 1): Counter(users=900, buyers=120)}
        experiments.add_totals(connection, counts)
    expect(page.locator(".lift.better")).to_contain_text("+300%")
    page.get_by_role("button", name="Adopt").press("Enter")
    expect(page.locator(".experiment-summary")).to_contain_text("“like longer” has been adopted")
    assert "Pins: from Tea no. 1 at position 1 to none" in confirmations[0]
    saved = http.get("/placements/home").json()
    assert (saved["k"], saved["exclude_seen"]) == (5, True)
    page.get_by_role("button", name="Delete").press("Enter")
    expect(page.locator("#experiments h2")).to_have_count(0)


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_placement_is_edited_by_keyboard_with_live_preview(open_page, shop):
    page, http = open_page()
    attributes = {"brand": MARKUP[:40], "launch": "2026-03-31T18:00:00Z"}
    markup_item = {"item_id": "toys-1", "title": MARKUP, "attributes": attributes}
    image_url = str(http.base_url.copy_with(host="localhost", path="/toy.svg"))  # another origin
    page.route(image_url, lambda route: route.fulfill(path=STATIC_DIRECTORY / "logo.svg"))
    images = [("toys-1", image_url), ("tea-9", "javascript:alert(1)")]
    http.put("/items", json=[*build_priced_items(), markup_item])
    http.put("/items", json=[{"item_id": item_id, "image_url": url} for item_id, url in images])
    page.goto("/dashboard/placements")
    page.get_by_label("Name of a new placement").fill(f"{MARKUP} ")
    page.keyboard.press("Enter")
    item_names = page.locator("#result ol .name")
    filter_input = page.get_by_label("Filter", exact=True)
    expect(item_names).to_have_count(10)

    page.get_by_text("Edit as text").press("Enter")
    filter_input.fill("prize < 2")
    expect(page.locator("#error-filter")).to_have_text("No item has the attribute prize.")
    expect(filter_input).to_have_attribute("aria-invalid", "true")
    filter_input.fill("bra")
    for _word in ("the attribute", "the operator", "the value"):
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
    expect(item_names).to_have_text([re.compile("<script>")])
    expect(page.get_by_label("value", exact=True)).to_have_value(MARKUP[:40])
    expect(page.locator("#result img")).not_to_have_js_property("naturalWidth", 0)

    page.get_by_label("Remove this condition").press("Enter")
    expect(item_names).to_have_count(10)
    page.get_by_role("button", name="+ Date").press("Enter")
    page.get_by_label("Test").select_option("between")
    page.get_by_label("to", exact=True).fill("2026-03-31")
    expect(item_names).to_have_text([re.compile("<script>")])

    page.get_by_label("Remove this condition").press("Enter")
    page.get_by_role("button", name="Price range").press("Enter")
    for key in ("2", "Tab", "3"):
        page.keyboard.press(key)
    expect(filter_input).to_have_value("price BETWEEN 2 AND 3")
    expect(page.locator("#result ol")).to_contain_text("price 3")

    page.get_by_label("Pin an item").fill("TEA no. 9")
    page.keyboard.press("Control+s")
    expect(page.locator("#action-error")).to_contain_text("choose a match for “TEA no. 9”")
    page.keyboard.press("Enter")
    expect(page.locator("#pin-rules .rule .name")).to_have_text("Tea no. 9")
    page.get_by_label("Add a category").fill("TEA")
    page.keyboard.press("Enter")
    expect(page.locator("#category-rules .rule .name")).to_have_text("tea")
    page.keyboard.press("Control+s")
    expect(page.locator("#saving .badge")).to_have_text("saved")
    assert http.get("/placements").json()["placements"] == [
        {
            "name": MARKUP,
            "strategy": "pgcn",
            "novelty": 0.3,
            "diversity": 0.3,
            "filter": "price BETWEEN 2 AND 3",
            "category": ["tea"],
            "pin": [{"item_id": "tea-9", "position": 1}],
        }
    ]
    expect(page.locator("[data-option=pin]")).to_contain_text("Tea no. 9")
    expect(page.locator("main img, main script")).to_have_count(0)

    page.get_by_label("Pins: remove").click()
    expect(page.locator("#saving .badge")).to_have_text("not saved")
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_text("There is no placement yet.")).to_be_visible()


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_stale_save_is_refused_merged_and_restored_on_a_phone(open_page, shop):
    page, http = open_page()
    http.put("/placements/home", json={"k": 3})
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto("/dashboard/placement?name=home")
    page.get_by_role("combobox", name="List", exact=True).select_option("popular")
    page.get_by_label("Rotation").fill("0.5")
    save_button = page.get_by_role("button", name="Save")
    expect(save_button).to_be_in_viewport()
    with page.expect_event("dialog") as leaving:
        page.once("dialog", lambda dialog: dialog.dismiss())
        page.get_by_role("link", name="Models").click(no_wait_after=True)
    assert leaving.value.type == "beforeunload"

    http.put("/placements/home", json={"k": 4})
    save_button.click()
    expect(page.locator("#action-error")).to_contain_text("Nothing was changed")
    expect(page.locator("#conflict")).to_contain_text("Items 3 → 4")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    with page.expect_event("load"):
        page.get_by_text("Add my changes to it").click()
    save_button.click()
    expect(page.locator("#history")).to_contain_text("Rotation off → 0.5")
    assert http.get("/placements/home").json().items() >= {"k": 4, "rotation": 0.5}.items()

    page.on("dialog", lambda dialog: dialog.accept("cart"))
    with page.expect_event("load"):
        page.get_by_label("Restore revision 1").click()
    expect(page.get_by_label("Items", exact=True)).to_have_value("3")
    expect(page.get_by_role("combobox", name="List", exact=True)).to_have_value("popular")
    page.get_by_label("Copy revision 2").click()
    expect(page.locator("h1")).to_have_text("cart")
    assert http.get("/placements/cart").json()["k"] == 4


def test_rule_builder_preserves_the_meaning_of_text(browser):
    page = browser.new_page()
    module_url = f"data:text/javascript,{quote((STATIC_DIRECTORY / 'conditions.js').read_bytes())}"
    round_trip = f"""async (text) => {{
        const {{ parseConditions, formatConditions }} = await import("{module_url}");
        const model = parseConditions(text);
        return model && formatConditions(model.conditions, model.joiner);
    }}"""
    for text in (
        "price between 1.5 and 20 and not brand in ('a, b', 'O''Neil AND $&') and stock.de>0",
        "`größe cm` != -2 or title contains '? @ *' or sale = true or ends > now",
        "launch >= '2026-03-01' AND notes = 'x' AND origin NOT IN (1, 2)",
    ):
        assert parse_filter(page.evaluate(round_trip, text))[1:] == parse_filter(text)[1:]
    for text in ("a = 1 AND b = 2 OR c = 3", "NOT (a = 1)", "a < item.a", "a = 1 AND", "a = 1e3"):
        assert page.evaluate(round_trip, text) is None
