"""The console, in a real browser against a real server."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from scipy.spatial.distance import cdist

from tests.servers import ExplorankServer, wait_until
from tests.service.web.console_page import ConsolePage
from tests.service.web.openapi_examples import run_openapi_examples

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
MARKUP = "<img src=x onerror=alert(1)>"
CENTRE_EXPRESSION = "(({x, y, width, height}) => [x + width / 2, y + height / 2])(cell.getBBox())"

PAGE_NAMES = ("overview", "users", "models", "experiments", "catalogue")

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module", params=["chromium", "firefox", "webkit"])
def browser(request):
    with sync_playwright() as playwright:
        browser_type = playwright[request.param]
        path = CHROMIUM if request.param == "chromium" and CHROMIUM else browser_type.executable_path
        if not Path(path).exists():
            pytest.skip(f"{request.param} is not installed; run `playwright install {request.param}`")
        with browser_type.launch(executable_path=path) as browser:
            yield browser


@pytest.fixture(scope="module")
def demo(browser, tmp_path_factory):
    """A trained demo for each browser. Its tests must tolerate each other's changes."""
    directory = tmp_path_factory.mktemp("demo")
    with ExplorankServer(directory, "--demo", "--store-timeout", 10, workers=1, train=True) as server:
        yield server


@pytest.fixture
def console_page(browser):
    viewport = {"width": 1440, "height": 900}
    with browser.new_context(viewport=viewport, reduced_motion="reduce") as context:
        console_page = ConsolePage(context.new_page())
        yield console_page
    assert console_page.errors == []


@pytest.fixture
def start_server(tmp_path):
    servers = []

    def start_with_options(*options):
        servers.append(ExplorankServer(tmp_path, "--store-timeout", 10, *options, workers=1).start())
        return servers[-1]

    yield start_with_options
    for server in servers:
        server.kill()


def request_json(server, method, path, **body):
    return server.http.request(method, path, json=body).raise_for_status().json()


def test_demo_rating_updates_the_map_and_the_ranking(console_page, demo):
    server = demo
    page = console_page.page
    console_page.open_page(server, "/#/users?model=gp-ucb")
    console_page.wait_until_idle()
    page.get_by_text("Start as a new user").click()
    console_page.wait_until_idle()
    initial_colours = console_page.get_colours()
    assert (len(initial_colours), len(set(initial_colours.values()))) == (120, 1)

    item = next(iter(initial_colours))
    console_page.click_cell(item)
    page.get_by_label("Rate 1").click()
    console_page.wait_until_idle()
    user = page.input_value("#user")
    market = page.input_value("#market")
    (stored,) = server.http.get(f"/v1/users/{user}").json()["ratings"]
    assert (stored["item_id"], stored["rating"]) == (item, 1)
    options = request_json(server, "POST", "/v1/rank", user_id=user, market=market, model="gp-ucb")["options"]
    assert console_page.get_ranked_ids() == [option["item_id"] for option in options[:10]]
    assert f"{options[0]['score']:.2f}" in page.inner_text("#ranking li")
    assert f"Why {item}" in page.inner_text("#explanation")
    assert page.inner_text("#scale-high") == "5.00 better"  # the symmetric range would exceed the scale

    # On each colour scale, the green channel decreases with the distance from the pale end.
    for label, field, sign in [
        ("Expected rating", "mean", 1),
        ("Uncertainty", "sd", -1),
        ("Choice probability", "probability", -1),
    ]:
        page.locator("#colour-field").get_by_text(label).click()
        colours = console_page.get_colours()
        greens = [
            colours[option["item_id"]][1]
            for option in sorted(options, key=lambda option: sign * option[field])
        ]
        assert greens == sorted(greens)
        assert len(set(greens)) > 30

    page.locator("#colour-field").get_by_text("Expected rating").click()
    page.select_option("#model", "bmt-ucb")
    console_page.wait_until_idle()
    assert len(set(console_page.get_colours().values())) == 2  # the mean tracker updates only the rated item
    page.select_option("#market", next(name for name in ("leeds", "york") if name != market))
    console_page.wait_until_idle()
    assert not set(console_page.get_colours()) & set(initial_colours)


def test_prompts_for_a_key_and_escapes_markup(console_page, start_server):
    server = start_server("--admin-key", "admin", "--client-key", "client")
    page = console_page.page
    server.http.headers["Authorization"] = "Bearer admin"
    items = [
        {
            "item_id": name,
            "features": {MARKUP: x, "y": -x, "tags": [MARKUP], "size": None, "new": True},
            "market": [MARKUP, "m"],
            "category": MARKUP,
            "text": MARKUP,
        }
        for x, name in enumerate([MARKUP, "a/b", "用户"])
    ]
    request_json(server, "PUT", "/v1/items", items=items)
    for user, rating in (("..", 5), (MARKUP, 2)):
        request_json(server, "POST", "/v1/ratings", user_id=user, item_id=MARKUP, rating=rating)

    assert "default-src 'none'" in console_page.open_page(server).headers["content-security-policy"]
    for key, message in (("wrong", ""), ("client", "not valid"), ("Bearer admin", "requires an admin key")):
        expect(page.locator("#key-dialog")).to_be_visible()
        expect(page.locator("#key-error")).to_contain_text(message)
        assert MARKUP not in page.text_content("body")
        page.get_by_label("Admin key").fill(key)
        page.keyboard.press("Enter")
    console_page.wait_until_idle()
    assert "★ 5" in page.inner_text("#history")
    page.fill("#user", MARKUP)
    page.keyboard.press("Enter")
    console_page.wait_until_idle()
    assert "★ 2" in page.inner_text("#history")

    console_page.click_cell("a/b")
    page.locator("#cells path").first.hover()
    for selector in ("#ranking", "#explanation", "#history", "#tooltip", "#cells", "#market", "#x-axis"):
        assert MARKUP in page.text_content(selector), selector
    assert page.locator("img").count() == 0
    console_page.load_route(server, "catalogue")
    expect(page.locator("#similar-items")).to_contain_text("a/b")
    assert page.inner_text("#item-details").count(MARKUP) == 6
    assert page.locator("img").count() == 0
    assert page.locator(".stars").count() == 0  # outside the demo, nothing can be rated
    assert {path for method, path in console_page.requests if method != "GET"} == {"/v1/rank"}
    assert not any("admin" in path for _, path in console_page.requests)
    page.reload()
    console_page.wait_until_idle()


def test_renders_no_items_no_features_and_one_feature(console_page, start_server):
    server = start_server()
    page = console_page.page
    for name, text in (
        ("overview", "None in this period"),
        ("models", "No runs yet"),
        ("experiments", "No experiment yet"),
        ("catalogue", "No items yet"),
        ("users", "No items are available"),
    ):
        console_page.load_route(server, name)
        assert text in page.inner_text("main")

    request_json(server, "PUT", "/v1/models/default", learner="bmt")
    for features, caption in (
        (np.zeros((1, 0)), "no feature"),
        (np.zeros((30, 0)), "no feature"),
        (np.arange(30.0)[:, None] % 3, "positioned by f0"),
    ):
        items = [
            {"item_id": f"i{index}", "features": {"f0": row[0]} if row else {}}
            for index, row in enumerate(features.tolist())
        ]
        request_json(server, "PUT", "/v1/items", items=items)
        page.reload()
        console_page.wait_until_idle()
        assert caption in page.inner_text("#caption")
        assert len(
            {tuple(centre) for centre in console_page.evaluate_cells(CENTRE_EXPRESSION).values()}
        ) == len(features)

    assert page.locator("#cells text").all_text_contents()[-1] == "2"  # the axis has values

    server.kill()
    page.fill("#user", "other")
    page.keyboard.press("Enter")
    expect(page.locator("#error")).to_have_text("The service is unreachable.")
    expect(page.locator("#workspace")).to_be_hidden()
    for name in PAGE_NAMES:
        page.click(f"#{name}-link")
        expect(page.locator(f"#{name}-page")).not_to_have_attribute("hidden", "")
        expect(page.locator("#error")).to_be_visible()
        expect(page.locator(f"#{name}-page .content")).to_be_hidden()


def test_large_catalogue_is_sampled_on_the_map_and_fully_ranked(console_page, start_server):
    server = start_server()
    page = console_page.page
    rng = np.random.default_rng(0)
    group = np.arange(900) % 6
    features = (rng.normal(size=(6, 384))[group] + rng.normal(size=(900, 384))).round(2)
    items = [{"item_id": f"i{index}", "features": row} for index, row in enumerate(features.tolist())]
    request_json(server, "PUT", "/v1/items", items=items)
    request_json(server, "POST", "/v1/ratings", user_id="u", item_id="i899", rating=5)
    console_page.open_page(server)
    console_page.wait_until_idle()
    options = request_json(server, "POST", "/v1/rank", user_id="u")["options"]
    assert console_page.get_ranked_ids() == [option["item_id"] for option in options[:10]]
    centres = console_page.evaluate_cells(CENTRE_EXPRESSION)
    assert f"Only {len(centres)} of 900 items" in page.inner_text("#caption")
    assert set(console_page.get_ranked_ids()) <= set(centres)

    cell_groups = group[[int(item[1:]) for item in centres]]
    nearest = cdist([*centres.values()], [*centres.values()]).argsort(axis=1)[:, 1]
    assert (cell_groups[nearest] == cell_groups).mean() > 0.95

    page.locator("#cells path").first.hover()
    probability = next(option["probability"] for option in options if option["item_id"] == "i0")
    assert f"probability {100 * probability:#.2g}%" in page.inner_text("#tooltip")


def test_the_url_keeps_a_new_user_who_rates_by_keyboard(console_page, demo):
    page = console_page.page
    console_page.load_route(demo, "users?market=york&model=gp-ucb")
    for _ in range(2):
        console_page.click_button("Start as a new user")
        console_page.wait_until_idle()
        page.focus("#option-1")
        for key in ["Enter", *["Tab"] * 5, "Enter"]:
            page.keyboard.press(key)
        console_page.wait_until_idle()
        assert console_page.get_focused_id() == "option-1"

    def read_state():
        return [*map(page.input_value, ("#user", "#market", "#model")), page.inner_text("#history")]

    expected = read_state()
    assert expected[1:3] == ["york", "gp-ucb"]
    assert expected[3].count("★ 5") == 1
    page.reload()
    console_page.wait_until_idle()
    assert read_state() == expected
    page.get_by_role("link", name="API").click()
    expect(page.get_by_text("Rank candidates for a user")).to_be_visible()
    page.go_back()
    console_page.wait_until_idle()
    assert read_state() == expected


def test_a_learned_ranking_is_explained_by_what_sets_its_order(console_page, demo):
    page = console_page.page
    arms = demo.http.get("/v1/split/results").json()["arms"]
    console_page.load_route(demo, "users?user=u1")
    assert demo.http.get("/v1/split/results").json()["arms"] == arms  # viewing a user is no exposure
    page.select_option("#model", label="default (auto, learned)")
    console_page.wait_until_idle()
    values = [float(text[:-1]) for text in page.locator("#ranking b").all_text_contents()]
    assert values == sorted(values, reverse=True)
    chosen, liked, value = map(float, re.findall(r"([\d.]+)%", page.inner_text(".sum")))
    assert chosen * liked / 100 == pytest.approx(value, rel=0.06) == values[0]
    terms = page.inner_text("#terms")
    assert "×" in terms
    assert "_" not in terms


def test_a_user_is_shown_in_their_market_with_whole_ids_and_features(console_page, start_server):
    server = start_server()
    page = console_page.page

    def put_market(market):
        items = [
            {
                "item_id": f"{market}-{'long-prefix-' * 6}{index}",
                "features": {f"x{column}": index * column for column in range(8)},
                "market": market,
            }
            for index in range(3)
        ]
        request_json(server, "PUT", "/v1/items", items=items)
        return items[0]["item_id"]

    def enter_user(text):
        page.fill("#user", text)
        page.keyboard.press("Enter")
        console_page.wait_until_idle()

    put_market("a")
    console_page.load_route(server, "users")
    item_id = put_market("b")
    request_json(server, "POST", "/v1/ratings", user_id="u", item_id=item_id, rating=5)
    server.http.delete(f"/v1/items/{item_id}").raise_for_status()
    enter_user("u ")
    assert (page.input_value("#user"), page.input_value("#market")) == ("u", "b")
    assert page.locator("#ranking .name").evaluate_all(
        "names => names.every(name => name.scrollWidth <= name.clientWidth)"
    )
    page.locator("#explanation").get_by_text("2 more").click()
    expect(page.locator("#explanation .chip:visible")).to_have_count(8)

    request_json(server, "POST", "/v1/ratings", user_id="u", item_id=item_id, rating=2)
    page.click("#user")
    assert page.input_value("#user") == "u"
    page.keyboard.press("Enter")
    expect(page.locator("#history")).to_contain_text("★ 2")
    page.select_option("#market", "a")
    expect(page.locator("#user-notice")).to_contain_text("latest event was in b")
    enter_user("unknown")
    expect(page.locator("#user-notice")).to_contain_text("has no events")


def test_every_page_fits_a_phone(browser, demo):
    options = {"viewport": {"width": 390, "height": 800}, "is_mobile": browser.browser_type.name != "firefox"}
    with browser.new_context(color_scheme="dark", **options) as context:
        console_page = ConsolePage(context.new_page())
        page = console_page.page
        for name in PAGE_NAMES:
            console_page.load_route(demo, name)
            assert page.locator(".empty:visible").count() == 0, name
            assert page.evaluate("document.documentElement.scrollWidth") == 390, name
        console_page.open_page(demo, "/docs")
        expect(page.get_by_text("Rank candidates for a user")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert console_page.errors == []


def test_the_overview_shows_the_totals_of_the_selected_period(console_page, demo):
    page = console_page.page
    console_page.load_route(demo, "overview")
    page.get_by_text("30 days").click()
    console_page.wait_until_idle()
    events, users = (int(text.replace(",", "")) for text in page.locator(".figure").all_inner_texts()[:2])
    assert events == pytest.approx(
        demo.http.get("/v1/overview?period=month").json()["total"]["events"], abs=10
    )
    assert users == pytest.approx(200, rel=0.08)
    assert page.locator(".column-chart > div").count() == 4 * 30
    assert "Full durability" in page.inner_text("main")


def test_the_catalogue_is_searched_and_filtered(console_page, demo):
    page = console_page.page
    console_page.load_route(demo, "catalogue")
    page.get_by_role("searchbox").fill("sushi")
    page.keyboard.press("Enter")
    console_page.wait_until_idle()
    page.get_by_label("Filter field").fill("price")
    page.get_by_label("Filter operator").select_option("lt")
    page.get_by_label("Filter value").fill("12")
    page.keyboard.press("Enter")
    page.reload()
    console_page.wait_until_idle()
    items = demo.http.get("/v1/items").json()["items"]
    expected = [
        each["item_id"] for each in items if "sushi" in each["item_id"] and each["features"]["price"] < 12
    ]
    assert page.locator("[id^=item-] > .name > bdi").all_text_contents() == expected[:20]
    page.press("#item-1", "Enter")
    expect(page.locator("#item-details h2")).to_contain_text(expected[1])
    similar_items = demo.http.get(f"/v1/items/{expected[1]}/similar").json()["items"]
    expect(page.locator("#similar-items bdi")).to_have_text([each["item_id"] for each in similar_items])
    page.get_by_label("Remove the filter price < 12").click()
    assert "filter" not in page.url


def test_the_focus_stays_in_the_page_when_its_control_disappears(console_page, demo):
    console_page.load_route(demo, "catalogue")
    for link_id in ("#next-page", "#first-page"):
        console_page.page.press(link_id, "Enter")
    expect(console_page.page.locator("#catalogue-page .content")).to_be_focused()


def test_the_experiment_is_plotted_and_the_split_is_set_after_a_confirmation(console_page, demo):
    page = console_page.page
    console_page.load_route(demo, "experiments")
    low, high = demo.http.get("/v1/split/results").json()["arms"][0]["choice_rate"]["interval"]
    assert f"{low:.1%} to {high:.1%}" in page.inner_text(".interval-plot")
    assert page.locator(".interval-track .bonus").count() == 9
    page.get_by_label("Weight of default").fill("3")
    for answer, expected_weight in (("Cancel", 1), ("Set it", 3)):
        console_page.click_button("Set the split")
        console_page.click_button(answer)
        if answer != "Cancel":
            expect(page.locator(".interval-plot")).to_have_count(0)
        assert demo.http.get("/v1/split").json()["weights"] == {"bmt-ucb": 1, "default": expected_weight}


def test_a_model_is_rolled_back_after_a_confirmation_and_trained(console_page, demo):
    page = console_page.page
    console_page.load_route(demo, "models?run=1")
    run = demo.http.get("/v1/training").json()["runs"][-1]
    assert run["outcome"] == "promoted"
    for metrics in (run["holdout"]["challenger"], *run["baselines"].values()):
        assert f"{metrics['ndcg_10']:.3f}" in page.inner_text("table")
    for answer, is_fitted in (("Cancel", True), ("Roll back", False)):
        console_page.click_button("Roll back to version 1")
        console_page.click_button(answer)
        wait_until(lambda: demo.http.get("/v1/models/auto").json()["fitted"] == is_fitted)  # noqa: B023
    console_page.wait_until_idle()
    console_page.click_button("Train now")
    expect(page.locator("#train")).to_have_text("Training…")
    wait_until(lambda: demo.http.get("/v1/training").json()["runs"][0]["trigger"] == "request")


def test_the_examples_at_docs_succeed_on_the_demo_and_keep_its_model(demo):
    run_openapi_examples(demo.http)
    assert demo.http.get("/v1/models/default").json()["name"] == "auto"
