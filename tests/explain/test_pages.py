"""The pages of `explain --html` and `--site`, in headless Chromium."""

import json
import re
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from threading import Thread

import pytest
from support.browser import CHROMIUM, DRIVER, chromium, resize
from support.models import TOKENS, rewritten

from refengine import Context
from refengine.cli import main
from refengine.explain.topics import TOPICS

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


@pytest.fixture(scope="module")
def site_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host") / "a site"
    assert main(["explain", "--site", str(folder)]) == 0
    return folder


@pytest.fixture
def site(browser, site_folder):
    def load(page, width=1100, height=900):
        browser.get("about:blank")
        resize(browser, width, height)
        browser.get(f"{site_folder.as_uri()}/{page}")

    yield load
    assert browser.get_log("browser") == []


SHOWN = "article:not([hidden]) section:not([hidden])"


def every(browser, selector):
    return browser.find_elements("css selector", selector)


def one(browser, selector):
    return browser.find_element("css selector", selector)


def step(browser):
    """The number of the one step that shows."""
    script = "return [...document.querySelectorAll('section')].filter(s => s.checkVisibility())"
    (section,) = browser.execute_script(script)
    n = int(section.get_attribute("id").split("&")[0])
    assert one(browser, "#place").text.startswith(f"{n} of")
    return n


def press(browser, key):
    from selenium.webdriver import ActionChains, Keys

    ActionChains(browser).send_keys(getattr(Keys, key)).perform()


def choose(browser, name, value):
    from selenium.webdriver.support.select import Select

    Select(one(browser, f"select[name={name}]")).select_by_visible_text(value)


def test_stepping_by_mouse_and_keyboard(browser, visit):
    visit("context-shift")
    back, next = every(browser, "button")
    assert step(browser) == 1 and back.get_attribute("aria-disabled") == "true"
    for button, expected in (next, 2), (next, 3), (back, 2):
        button.click()
        assert step(browser) == expected
    keys = "RIGHT", "LEFT", "END", "RIGHT", "HOME", "LEFT"
    for key, expected in zip(keys, (3, 2, 5, 5, 1, 1), strict=True):
        press(browser, key)
        assert step(browser) == expected
    one(browser, "#step").click()  # in its middle
    press(browser, "RIGHT")
    assert step(browser) == 4
    browser.refresh()
    assert step(browser) == 4
    assert "refengine explain state" in one(browser, "footer").text


def test_a_step_has_a_link_and_back_returns_to_the_one_before(browser, site):
    site("context-shift.html")
    for _ in range(3):
        one(browser, "#next").click()
    choose(browser, "drop", "2")
    link = one(browser, f"{SHOWN} h2 a").get_attribute("href")
    assert link == browser.current_url and step(browser) == 4

    for n, title in (4, "at 8-9"), (3, "delta=-4"), (2, "p1=8"), (1, "at 0-11"):
        browser.back()
        assert step(browser) == n and title in one(browser, f"{SHOWN} h2").text
    browser.forward()
    assert step(browser) == 2

    site(link.rpartition("/")[2])
    assert step(browser) == 4 and "at 10-11" in one(browser, f"{SHOWN} h2").text
    assert one(browser, "select[name=drop]").get_attribute("value") == "2"


@pytest.mark.parametrize(("address", "n"), [("#2", 2), ("#99", 4), ("#x&drop=<b>", 1), ("#-1", 1)])
def test_any_address_shows_the_heading_of_a_step(browser, site, address, n):
    site(f"state.html{address}", 390, 700)
    assert step(browser) == n and is_heading_in_sight(browser)


def is_heading_in_sight(browser):
    script = """const [bar, heading] = [...arguments].map(each => each.getBoundingClientRect());
        return bar.bottom <= heading.top && heading.bottom < innerHeight"""
    return browser.execute_script(script, one(browser, "nav"), one(browser, f"{SHOWN} h2"))


def test_next_goes_to_the_top_of_the_step_and_keeps_the_focus(browser, site):
    site("sliding-window.html", 390, 700)
    next = one(browser, "#next")
    browser.execute_script("arguments[0].focus()", next)
    for n in 2, 3, 4, 5:
        browser.execute_script("scrollTo(0, document.body.scrollHeight)")
        assert not is_heading_in_sight(browser)
        press(browser, "ENTER")
        assert step(browser) == n and is_heading_in_sight(browser)
        assert browser.switch_to.active_element == next

    browser.execute_script("arguments[0].focus()", one(browser, f"{SHOWN} summary"))
    press(browser, "LEFT")  # which hides what had the focus
    assert browser.switch_to.active_element == one(browser, f"{SHOWN} h2 a")


@pytest.mark.parametrize(
    ("page", "name", "value", "before", "after"),
    [
        ("sliding-window.html#5", "window", "2", "has lost positions", "swa, cell 0: filled"),
        ("cells.html#5", "type", "q4_0", "= 262144", "= 73728"),
        ("context-shift.html#2", "drop", "6", '"there was a small"', "a small grey cat"),
    ],
)
def test_a_choice_changes_the_result(browser, site, page, name, value, before, after):
    site(page)
    assert before in (text := one(browser, "main").text) and after not in text
    choose(browser, name, value)
    assert after in (text := one(browser, "main").text) and before not in text
    assert step(browser) == int(page[-1])


def test_links_lead_through_every_topic_on_a_static_host(browser, site_folder):
    handler = partial(SimpleHTTPRequestHandler, directory=site_folder.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as host:
        Thread(target=host.serve_forever, daemon=True).start()
        browser.get(f"http://127.0.0.1:{host.server_port}/a%20site/")
        one(browser, "main a").click()
        titles = [browser.title]
        while following := every(browser, "a[rel=next]"):
            following[0].click()
            titles.append(browser.title)
        assert titles == [topic.title for topic in TOPICS.values()]
        one(browser, "footer a").click()
        assert [link.text for link in every(browser, "main a")] == titles
        host.shutdown()
    assert browser.get_log("browser") == []


def test_a_step_shows_its_source_and_links_to_the_file(browser, site):
    site("context-shift.html#3")
    one(browser, f"{SHOWN} summary code").click()
    assert one(browser, f"{SHOWN} pre").text.startswith("def seq_add(")
    one(browser, f"{SHOWN} summary a").click()
    assert one(browser, ":target").text.strip().startswith("def seq_add(")
    browser.back()
    assert step(browser) == 3


# What is wrong with the step that shows, after the browser has drawn it.
FAULTS = """
const section = document.querySelector(arguments[0]), done = arguments[1];
const all = (parent, selector) => [...parent.querySelectorAll(selector)];
const top = each => Math.round(each.getBoundingClientRect().top);
all(section, "details").forEach(each => each.open = true);
requestAnimationFrame(() => requestAnimationFrame(() => {
  const faults = [], page = document.documentElement;
  if (page.scrollWidth > page.clientWidth) faults.push("the page is too wide");
  for (const each of all(section, ".scroll")) {
    const hasCue = getComputedStyle(each, "::before").content.includes("Scroll sideways");
    if (hasCue != each.scrollWidth > each.clientWidth) faults.push("cut off with no cue");
  }
  for (const strip of all(section, ".strip")) {
    const labels = all(strip, ".labels div").map(top), boxes = all(strip, ".box");
    if (!boxes.every(box => labels.includes(top(box)))) faults.push("a row has no labels");
    if (strip.querySelector(".labels").offsetHeight != strip.offsetHeight) faults.push("labels");
  }
  done(faults);
}));
"""


def assert_each_step_fits(browser):
    for n in range(1, int(one(browser, "#step").get_attribute("max")) + 1):
        browser.execute_script("show(arguments[0])", n)
        assert step(browser) == n and every(browser, f"{SHOWN} figure")
        assert browser.execute_async_script(FAULTS, SHOWN) == [], n
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


@pytest.mark.parametrize("topic", TOPICS)
def test_each_step_fits_a_phone_and_fetches_nothing(browser, site, topic):
    site(f"{topic}.html", 390)
    assert_each_step_fits(browser)


def contrast(first, second):
    """WCAG's ratio, of two colours as CSS gives them."""

    def luminance(colour):
        parts = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
        r, g, b = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in parts)
        return 0.2126 * r + 0.7152 * g + 0.0722 * b

    low, high = sorted(map(luminance, (first, second)))
    return (high + 0.05) / (low + 0.05)


@pytest.mark.parametrize(
    ("scheme", "like"), [("dark", "rgb(0,0,0)"), ("light", "rgb(255,255,255)")]
)
def test_the_pages_follow_the_colour_scheme(browser, site, scheme, like):
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    # Each text's colour, and what is behind it: its parents' backgrounds, painted in turn.
    script = """
    const canvas = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
    return [...document.querySelectorAll("body *")]
      .filter(each => each.checkVisibility() && !each.children.length && each.textContent.trim())
      .map(each => {
        const parents = [];
        for (let at = each; at; at = at.parentElement) parents.unshift(at);
        for (const at of parents) {
          canvas.fillStyle = getComputedStyle(at).backgroundColor;
          canvas.fillRect(0, 0, 1, 1);
        }
        return [getComputedStyle(each).color, canvas.getImageData(0, 0, 1, 1).data.join()];
      });"""
    for page in "index", "dsa", "rope", "source/refengine.memory.planner":
        site(f"{page}.html#3")
        background = one(browser, "body").value_of_css_property("background-color")
        assert contrast(background, like) < 1.2
        assert min(contrast(*pair) for pair in browser.execute_script(script)) >= 4.5
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": []})


def test_a_prompt_of_emoji_japanese_and_html_is_legible(browser, visit, talking_model):
    prompt = "猫が好き 🐈\u200d⬛\n</script><b>"
    visit(talking_model, "-p", prompt)
    resize(browser, 390)
    assert one(browser, "blockquote").text == prompt and len(every(browser, "script")) == 1
    tokens = [span.text for span in every(browser, f"{SHOWN} .box span[title=token]")]
    assert tokens[:4] == ["猫[1/3]", "猫[2/3]", "猫[3/3]", "が[1/3]"]
    assert "🐈\u200d⬛[10/10]" in tokens and "\\x" not in one(browser, "main").text
    assert_each_step_fits(browser)
    assert every(browser, ".overflows .matrix")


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
    assert HOSTILE in one(browser, "p").text and not every(browser, "img")
    assert step(browser) == 1


def test_a_notebook_draws_the_memory(browser, model, tmp_path):
    ctx = Context(model, n_ctx=512)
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
