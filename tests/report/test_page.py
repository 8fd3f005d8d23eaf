import os
import re
import shutil

import pytest

from benchmarks.simulated import simulate, write_point, write_sweep
from harness import UserError
from harness.commands.parse import parse
from harness.commands.report import plot, report
from harness.core.records import Outcome

_OFFLINE = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"


@pytest.fixture(scope="module")
def browser(sweep, tmp_path_factory):
    from selenium import webdriver

    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        (pytest.fail if os.environ.get("HARNESS_TEST_NO_SKIPS") else pytest.skip)("needs chromium and chromedriver")
    folder = tmp_path_factory.mktemp("page")
    report([str(sweep), "-o", str(folder / "report.html")])
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = ["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for flag in ["headless", *_OFFLINE.split(), f"user-data-dir={folder / 'profile'}", *as_root]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as window:
        window.get((folder / "report.html").as_uri())
        yield window


def texts(browser, selector):
    visible = "[...document.querySelectorAll(arguments[0])].filter(element => !element.closest('[hidden]'))"
    return browser.execute_script(f"return {visible}.map(element => element.textContent)", selector)


def test_the_page_loads_alone_and_without_errors(browser):
    assert browser.execute_script("return [...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []
    assert texts(browser, ".answer") == ["draft", "trim rate=0.5"]
    assert texts(browser, "#failures strong")[:2] == ["incomplete", "failed"]
    assert "harness model=simulated dataset=simulated method=trim trim.rate=0.25" in texts(browser, "#commands pre")
    assert texts(browser, "#environment h3") == ["a simulated machine"]


def test_outputs_and_errors_stay_text(browser, markup):
    assert browser.title != "run"
    assert len(texts(browser, "script")) == 1
    assert texts(browser, "#outputs ins") == [markup] * 4
    assert texts(browser, "#failures pre") == [f"Traceback\n{markup}"]


def test_the_table_sorts_by_number_and_filters(browser):
    place = texts(browser, "th").index("Latency speed-up (×)") + 1

    def speedups():
        return [text.partition("×")[0] for text in texts(browser, f"td:nth-child({place})")]

    ascending = ["0.50", "1.00", "2.00", "2.50", "3.00", "12.00"]
    for expected in (ascending, ascending[::-1]):
        browser.find_element("css selector", f"th:nth-child({place}) button").click()
        assert speedups() == [*expected, "", "", ""]
    browser.find_element("id", "filter").send_keys("TRIM ok")
    assert speedups() == ["12.00", "3.00", "2.00"]


def test_a_single_point_and_a_lone_failure_get_a_report(tmp_path):
    write_point(tmp_path / "one", simulate(1))
    write_point(tmp_path / "bad", [], outcome=Outcome("failed", "out of memory"))
    for name, words in [("one", "Only the baseline finished"), ("bad", "out of memory")]:
        report([str(tmp_path / name)])
        assert words in (tmp_path / name / "report.html").read_text(encoding="utf-8")
    with pytest.raises(UserError, match="no point has finished"):
        plot([str(tmp_path / "bad")])


def test_a_broken_promise_of_equal_tokens_heads_the_page_of_a_table(tmp_path):
    write_point(tmp_path, simulate(3))
    write_point(tmp_path, simulate(3, changed=1), {"method": "draft", "lossless": True})
    parse([str(tmp_path), "-o", str(tmp_path / "table.csv")])
    report([str(tmp_path / "table.csv")])
    page = (tmp_path / "table-report.html").read_text(encoding="utf-8")
    assert "1 lossless point gave other tokens" in page.partition("</header>")[0]
    assert "give the results folder" in page


def test_a_thousand_points_get_a_report(tmp_path):
    write_sweep(tmp_path, 1000, 2, new_tokens=4)
    report([str(tmp_path)])
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert len(re.findall('<dt id="point-', page)) == 1000
    assert page.count("<h4>Fastest</h4>") == 20
    assert "more figures are left out" in page
    assert len(page) < 10e6


@pytest.mark.parametrize(("arguments", "message"), [(["--max-loss", "-1"], "0 to 100"), (["-o", "a.csv"], "is HTML")])
def test_bad_input_gets_one_line(sweep, arguments, message):
    with pytest.raises(UserError, match=message):
        report([str(sweep), *arguments])
