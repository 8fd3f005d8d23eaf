"""The report, used in Chromium as a reader would use it."""

import os
import shutil

import pytest

from benchmarks.simulated import simulate, write_point, write_sweep
from harness import load
from harness.commands.report import report
from harness.core.records import Outcome

_OFFLINE = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
TAB, RIGHT, SHIFT, ESCAPE = "\ue004", "\ue014", "\ue008", "\ue00c"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("page")


@pytest.fixture(scope="module")
def chromium(sweep, folder):
    from selenium import webdriver

    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        (pytest.fail if os.environ.get("HARNESS_TEST_NO_SKIPS") else pytest.skip)("needs chromium and chromedriver")
    report([str(sweep), "-o", str(folder / "report.html")])
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = ["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for flag in ["headless", *_OFFLINE.split(), f"user-data-dir={folder / 'profile'}", *as_root]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as window:
        window.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(folder)})
        yield window


@pytest.fixture
def browser(chromium, folder):
    resize(chromium, 1280, 800)
    chromium.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})
    chromium.get((folder / "report.html").as_uri())
    yield chromium
    assert chromium.get_log("browser") == []


def resize(browser, width, height):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)


def each(browser, selector, expression):
    visible = "[...document.querySelectorAll(arguments[0])].filter(element => !element.closest('[hidden]'))"
    return browser.execute_script(f"return {visible}.map(element => {expression})", selector)


def texts(browser, selector):
    return each(browser, selector, "element.textContent")


def find(browser, selector):
    return browser.find_element("css selector", selector)


def settings(browser):
    return texts(browser, "tbody th a")


def soon(browser, condition):
    from selenium.webdriver.support.wait import WebDriverWait

    return WebDriverWait(browser, 30, poll_frequency=0.05).until(lambda _: condition())


def is_on_top(browser, element):
    """Whether nothing hides its middle."""
    script = """const box = arguments[0].getClientRects()[0];
    return arguments[0].contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2))"""
    return browser.execute_script(script, element)


def test_the_page_loads_alone(browser):
    assert each(browser, "img", "element.naturalWidth > 0") == [True] * 6
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert texts(browser, ".answer") == ["draft", "trim rate=0.5"]
    assert texts(browser, "#failures strong")[:2] == ["incomplete", "failed"]
    assert texts(browser, "#environment h3") == ["a simulated machine"]


def test_outputs_open_on_the_largest_loss_and_stay_text(browser, markup):
    assert browser.title != "run"
    assert len(texts(browser, "script")) == 2
    assert texts(browser, "#outputs details[open] summary")[0].startswith("trim rate=0.125:")
    assert texts(browser, ".expected span") == [f"{loss} {markup}" for loss in (15, 4, 2, 0.5)]
    assert texts(browser, "#outputs details[open] ins") == [f"{markup} ", " surely"]
    assert texts(browser, "#failures pre") == [f"Traceback\n{markup}"]


def test_the_numbers_of_cards_and_markers_are_the_table_s(browser, sweep):
    names, cells = each(browser, "thead th", "element.dataset.column"), "[...element.cells].map(c => c.textContent)"
    rows = [dict(zip(names, row, strict=True)) for row in each(browser, "tbody tr", cells)]
    cited = each(browser, ".numbers dd", "[+element.dataset.row, element.dataset.column, element.textContent]")
    assert len(cited) == 5 and all(rows[row][name] == text for row, name, text in cited)
    assert cited[0][2] == "2.50× [2.50, 2.50]"

    marker = find(browser, "[data-name=trim-rate] .wide .marker")
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", marker)
    from selenium.webdriver import ActionChains

    ActionChains(browser, duration=0).move_to_element(marker).perform()
    row = load(sweep).query("`trim.rate` == 0.125").iloc[0]
    score = f"Score (0–100): {row.score:.1f} [{row.score_low:.1f}, {row.score_high:.1f}]"
    assert soon(browser, lambda: find(browser, "#tip").text).splitlines()[::2] == ["trim rate=0.125", score]
    marker.send_keys(RIGHT)
    assert find(browser, "#tip").text.startswith("trim rate=0.25\n")


def test_each_button_lies_on_its_drawn_marker(browser):
    script = """const image = element.parentElement.querySelector("img"), canvas = document.createElement("canvas");
    [canvas.width, canvas.height] = [image.naturalWidth, image.naturalHeight];
    const paper = canvas.getContext("2d", {willReadFrequently: true});
    paper.drawImage(image, 0, 0);
    const [x, y] = [parseFloat(element.style.left) * canvas.width, parseFloat(element.style.top) * canvas.height];
    return [...paper.getImageData(x / 100, y / 100, 1, 1).data]"""
    colours = each(browser, "[data-name=trim-rate] .marker[aria-label^=trim]", f"{{ {script} }}")
    assert len(colours) > 20 and all(colour == pytest.approx(colours[0], abs=3) != [255] * 4 for colour in colours)


def test_a_figure_enlarges_and_downloads(browser, folder):
    image = find(browser, "[data-name=frontier] .wide img")
    usual = image.size["width"]
    find(browser, "[data-name=frontier] .enlarge").click()
    assert image.size["width"] > 1.2 * usual
    for kind, start in {"svg": b"<?xml", "png": b"\x89PNG"}.items():
        find(browser, f"dialog .download[value={kind}]").click()
        soon(browser, (folder / f"frontier.{kind}").exists)
        assert (folder / f"frontier.{kind}").read_bytes().startswith(start)
    browser.switch_to.active_element.send_keys(ESCAPE)
    soon(browser, lambda: image.size["width"] == usual)


def test_the_filter_matches_whole_values_by_column(browser):
    for query, expected in {
        "0.5": ["trim rate=0.5"],
        "baseline": ["baseline"],
        "method=baseline,DRAFT": ["baseline", "draft"],
        "trim.rate=.25": ["trim rate=0.25"],
        "rate = 0.25, 0.5": ["trim rate=0.25", "trim rate=0.5"],
        "speedup>2.7 kv_bytes<10MB": ["trim rate=0.125"],
        "TRIM status!=ok": ["trim rate=0.75", "trim rate=1"],
        "emul": ["send"],
        "sped>1": [],
    }.items():
        find(browser, "#filter").clear()
        find(browser, "#filter").send_keys(query)
        assert settings(browser) == expected, query
        assert find(browser, "#count").text.startswith(f"{len(expected)} of 9 points.")
    assert "There is no column sped" in find(browser, "#count").text


def test_sort_and_filter_survive_a_reload_and_the_rest_exports(browser, folder, sweep):
    find(browser, "select[data-column=method]").send_keys("trim")
    for _ in range(2):
        find(browser, "th[data-column=kv_bytes] button").click()
    browser.get(browser.current_url)
    assert settings(browser) == [f"trim rate={rate}" for rate in (0.5, 0.25, 0.125, 0.75, 1)]
    find(browser, "#export").click()
    soon(browser, (folder / "points.csv").exists)
    exported, whole = load(folder / "points.csv"), load(sweep)
    assert list(exported["trim.rate"]) == [0.5, 0.25, 0.125, 0.75, 1]
    assert exported.score_low[0] == whole[whole["trim.rate"] == 0.5].score_low.item()


def test_a_command_copies_with_one_click(browser):
    browser.execute_cdp_cmd(
        "Browser.grantPermissions", {"permissions": ["clipboardReadWrite", "clipboardSanitizedWrite"]}
    )
    find(browser, ".finding .copy").click()
    soon(browser, lambda: find(browser, ".finding .copy").text == "Copied")
    copied = browser.execute_async_script("navigator.clipboard.readText().then(arguments[0])")
    assert copied == "harness model=simulated dataset=simulated method=draft lossless=True"


def test_a_phone_shows_legible_figures_and_a_number_beside_each_setting(browser):
    resize(browser, 390, 800)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 390
    scales = each(browser, "img", "element.offsetParent && element.width / element.naturalWidth")
    assert [7.5 * scale * 96 / 72 >= 9 for scale in scales if scale] == [True] * 3
    browser.execute_script("document.querySelector('table').scrollIntoView()")
    assert is_on_top(browser, find(browser, "tbody td"))
    browser.execute_script("document.querySelector('#points .long').scrollLeft = 500")
    assert is_on_top(browser, find(browser, "tbody th a"))


def test_focus_never_hides_under_the_header(browser):
    resize(browser, 800, 260)
    link = find(browser, "tbody tr:last-child a")
    for _ in range(8):
        link.send_keys(SHIFT, TAB)
        link = browser.switch_to.active_element
        assert is_on_top(browser, link)
    assert link.text == "baseline"


def test_paper_gets_every_row_and_command(browser):
    resize(browser, 720, 300)
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
    browser.execute_script("dispatchEvent(new Event('beforeprint'))")
    clipped = "element.scrollHeight > element.clientHeight + 1 || element.scrollWidth > element.clientWidth + 1"
    assert not any(each(browser, ".long, .scroller", clipped))
    assert all(each(browser, "details", "element.open"))
    assert "Latency speed-up" in each(browser, "tbody td", "getComputedStyle(element, '::before').content")[0]


@pytest.mark.slow
def test_a_thousand_points_with_failures_and_warnings(browser, tmp_path):
    write_sweep(tmp_path, 1000, 2, new_tokens=4)
    task = {"dataset.task": "task3", "method": "draft"}
    write_point(tmp_path, simulate(2, workload=3, changed=1, new_tokens=4), task | {"lossless": True})
    write_point(tmp_path, [], task | {"draft.length": 9}, Outcome("failed", "out of memory"))
    report([str(tmp_path)])
    assert (tmp_path / "report.html").stat().st_size < 15e6
    browser.get((tmp_path / "report.html").as_uri() + "?filter=task=task1+rate=0.5&sort=-speedup")
    assert find(browser, "#count").text == "7 of 1002 points."
    assert len(texts(browser, "#commands pre")) == 1002
    assert len(texts(browser, "#findings details")) == 20
    assert "out of memory" in find(browser, "#failures").text and find(browser, ".alarm").is_displayed()
    assert "more figures are left out" in texts(browser, "#figures")[0]
