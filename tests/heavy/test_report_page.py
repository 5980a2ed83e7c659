"""The report in a real browser. Needs Chromium on the PATH, and Playwright's Python package to drive it."""

import shutil

import pytest

from planner.inputs.loading import complete, gather
from planner.optimize.result import Options
from planner.report.page.html import write_report

pytestmark = pytest.mark.heavy

HOSTILE = '</script><img src=x onerror="window.attacked=1"><script>window.attacked=1</script> & <b>bold</b>'
JOB = {
    "model": {"name": HOSTILE, "layers": 32, "hidden": 4096, "ffn_hidden": 14336, "heads": 32, "vocab": 128256},
    "cluster": {"device": "a100", "gpus": 8},
    "job": {"seq_len": 4096, "global_batch": 32},
    "strategy": {"tp": 2, "pp": 4},
}
CHARTS = ["schedule", "memory-by-rank", "memory-over-time", "time-by-cause"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "Chromium is not on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a file offline. Any message on the console, error or request for another file fails the test."""
    page = browser.new_context(offline=True).new_page()
    problems = []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))

    def open_file(path):
        page.goto(path.as_uri())
        return page

    yield open_file
    assert problems == []
    page.context.close()


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    from planner.optimize.run import search

    result = search(complete(gather(JOB, {})), Options())
    path = tmp_path_factory.mktemp("page") / "report.html"
    write_report(path, result.plan, result=result)
    return path


def assert_drawn(page, charts):
    for chart in charts:
        mark = page.locator(f"#{chart} .cartesianlayer :is(.point, .js-line)").first
        mark.wait_for(state="attached")
        assert mark.bounding_box()["height"] > 1, chart


def test_zooming_into_a_long_schedule_numbers_its_passes(visit, tmp_path):
    write_report(tmp_path / "report.html", complete(gather(JOB, {"global_batch": 256})))
    page = visit(tmp_path / "report.html")
    numbers = page.locator("#schedule .bartext")
    assert_drawn(page, ["schedule"])
    assert numbers.count() == 0
    page.evaluate("Plotly.relayout('schedule', {'xaxis.range': [0, 2]})")
    numbers.first.wait_for(state="attached")
    assert {"0", "1", "2"} <= set(numbers.all_text_contents())


def test_a_narrow_dark_window_is_readable(visit, searched):
    page = visit(searched)
    page.set_viewport_size({"width": 500, "height": 900})
    page.emulate_media(color_scheme="dark")
    why = page.locator('td[data-heading="Why it lost"]').first.bounding_box()
    assert why["x"] >= 0 and why["x"] + why["width"] <= 500
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 23, 29)"
    page.wait_for_function("document.getElementById('schedule').layout.font.color === 'rgb(228, 231, 235)'")
    assert not page.locator("#script").inner_text().startswith("#")


def test_a_plan_s_charts_are_drawn(visit, tmp_path):
    write_report(tmp_path / "report.html", complete(gather(JOB, {})))
    page = visit(tmp_path / "report.html")
    assert_drawn(page, CHARTS)
    # A forward and a backward for 32 micro-batches on 4 ranks, and each rank's optimizer step.
    assert page.locator("#schedule .cartesianlayer .point").count() == 2 * 32 * 4 + 4


def test_a_hostile_name_stays_text(visit, searched):
    page = visit(searched)
    assert page.title() == page.locator("h1").text_content() == f"Training plan for {HOSTILE}"
    assert page.locator("main :is(img, b, script)").count() == 0
    assert page.evaluate("window.attacked") is None


def test_the_candidates_are_drawn_and_sort_by_number(visit, searched):
    page = visit(searched)
    assert_drawn(page, [*CHARTS, "candidates"])

    def memory_after_a_click():
        page.get_by_role("button", name="Memory").click()
        cells = page.locator(".scroll td:nth-child(5)").all_text_contents()
        return [float(text.removesuffix(" GiB")) for text in cells if text]

    rising = memory_after_a_click()
    assert rising == sorted(rising) and rising[0] < rising[-1]
    assert memory_after_a_click() == rising[::-1]


def test_the_script_can_be_copied(visit, searched):
    page = visit(searched)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.locator("#copy").click()
    page.get_by_text("Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()").startswith("#!/bin/bash\n")


def test_it_fits_a_narrow_screen(visit, searched):
    page = visit(searched)
    page.set_viewport_size({"width": 400, "height": 800})
    page.reload()
    assert_drawn(page, CHARTS)
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_sizing_s_front_is_drawn(visit, tmp_path):
    from planner.questions.sizing import Goal, size

    job = {key: JOB[key] for key in ("model", "cluster", "job")}
    sizing = size([complete(gather(job, {"gpus": gpus})) for gpus in (1, 8, 16, 32)], Goal(1e11, None, 30), Options())
    write_report(tmp_path / "report.html", sizing.plan, sizing=sizing)
    page = visit(tmp_path / "report.html")
    assert_drawn(page, [*CHARTS, "sizing"])
    assert page.locator("#sizing .cartesianlayer .point").count() == 3 + 1  # those that fit, and the star
