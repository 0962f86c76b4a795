"""The pages of `explain --html`, in headless Chromium."""

import json
from importlib.util import find_spec

import pytest
from support.browser import CHROMIUM, DRIVER, chromium, resize
from support.models import TOKENS, rewritten

from refengine import Context
from refengine.explain import TOPICS

pytestmark = [
    pytest.mark.browser,
    pytest.mark.skipif(
        not (CHROMIUM and DRIVER and find_spec("selenium")),
        reason="it needs chromium, chromedriver and the browser extra",
    ),
]

HOSTILE = "</script><img src=x onerror=document.title='run'>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, cli, tmp_path):
    def load(*arguments):
        assert cli("explain", *arguments, "--html", tmp_path / "page.html")[0] == 0
        browser.get((tmp_path / "page.html").as_uri())

    resize(browser, 1100)
    yield load
    assert browser.get_log("browser") == []


def every(browser, selector):
    return browser.find_elements("css selector", selector)


def step(browser):
    """The number of the one step that shows."""
    (n,) = [i + 1 for i, each in enumerate(every(browser, "section")) if each.is_displayed()]
    assert every(browser, "#place")[0].text.startswith(f"{n} of")
    return n


def test_stepping_by_mouse_and_keyboard(browser, visit):
    from selenium.webdriver import ActionChains, Keys

    visit("context-shift")
    back, next = every(browser, "button")
    assert step(browser) == 1 and not back.is_enabled()
    for button, expected in (next, 2), (next, 3), (back, 2):
        button.click()
        assert step(browser) == expected
    keys = Keys.RIGHT, Keys.LEFT, Keys.END, Keys.RIGHT, Keys.HOME, Keys.LEFT
    for key, expected in zip(keys, (3, 2, 5, 5, 1, 1), strict=True):
        ActionChains(browser).send_keys(key).perform()
        assert step(browser) == expected
    every(browser, "#step")[0].click()  # in its middle
    ActionChains(browser).send_keys(Keys.RIGHT).perform()
    assert step(browser) == 4
    browser.refresh()
    assert step(browser) == 4


@pytest.mark.parametrize("topic", TOPICS)
def test_each_step_fits_a_phone_and_fetches_nothing(browser, visit, topic):
    visit(topic)
    resize(browser, 360)
    for n in range(1, len(every(browser, "section")) + 1):
        browser.execute_script("show(arguments[0])", n)
        assert step(browser) == n and every(browser, "section:not([hidden]) figure")
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 360
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def test_a_token_or_a_title_that_spells_html_stays_text(browser, visit, talking_model, tmp_path):
    tokens = [*TOKENS[:2], "</script>", *TOKENS[3:]]
    tokens += [f"[PAD{i}]" for i in range(len(tokens), 288)]
    model = rewritten(talking_model, tmp_path / "<b>.gguf", {"tokenizer.ggml.tokens": tokens})
    visit(model, "-p", "hello</script>")
    assert "</script>" in [span.text for span in every(browser, ".box span")]
    assert browser.title == "<b>.gguf" and len(every(browser, "script")) == 1

    scenario = {"format": "refengine-scenario", "version": 1, "about": HOSTILE}
    (tmp_path / "s.json").write_text(
        json.dumps(scenario | {"steps": [{"op": "save", "name": HOSTILE}]})
    )
    visit(tmp_path / "s.json")
    assert HOSTILE in every(browser, "p")[0].text and not every(browser, "img")
    assert step(browser) == 1


def test_a_notebook_draws_the_memory(browser, model, tmp_path):
    ctx = Context(model)
    ctx.decode([5, 6])
    (tmp_path / "cell.html").write_text(ctx.memory._repr_html_())
    browser.get((tmp_path / "cell.html").as_uri())
    boxes = every(browser, ".box")
    assert [box.text.split()[:2] for box in boxes] == [
        ["0", "id5"],
        ["1", "id6"],
        ["2-511", "free"],
    ]
    assert len({box.location["y"] for box in boxes}) == 1
