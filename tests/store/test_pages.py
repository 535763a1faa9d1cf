"""The report and MLflow's pages, in headless Chromium."""

import http.client
import shutil
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest

from store.making import add, command, job, recording, row_squares
from support import needs

NAME = "<img src=x onerror=alert(1)> $a^$ {{7*7}} </h2>"
TIMEOUT_MS = 120_000


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    needs(chromium, "Chromium")
    from playwright.sync_api import sync_playwright

    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[only_loopback, "--disable-gpu"])


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        context.set_default_timeout(TIMEOUT_MS)
        yield context.new_page()


def test_the_report_works_offline_and_names_stay_text(store, page, capsys):
    with recording(store) as recorder:
        func = row_squares(names=["</pre><b>", "k", "y"])
        add(recorder, func, {1: 9e-6, 2: "crash", 3: 4e-6, 4: "timeout"}, {3: 5e-6}, name=NAME, hardware=NAME)
        add(recorder, row_squares(30), {1: "crash"}, name="broken")
        recorder.add_model(NAME, "llvm", "test chip", 1e-3, 2e-3)
    only = job(store, {2: 1e-6}, func=row_squares(31), name="single")
    status, path = command(capsys, store, "report")
    assert status == 0
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.goto((store.files.folder / "report.html").as_uri())
    assert path.strip().endswith("report.html") and len(requests) == 1 and not errors
    assert page.locator("img, script, b").count() == 0
    cells = page.locator("#best tr").nth(1).locator("td").all_inner_texts()
    assert cells[1:5] == [NAME, "llvm", NAME, "5.00 us"]
    assert "1.00 ms" in page.inner_text("#models") and "No valid kernel" in page.inner_text("#result-2")
    assert {"crash", "timeout"} <= set(page.locator("#failures svg text").all_text_contents())
    assert page.locator("#roofline svg").count() == page.locator("#result-1 svg").count() == 2
    for title, text in (("Trace", "sch.split("), ("Source", "define ")):
        page.locator("#result-1").get_by_text(title, exact=True).click()
        assert text in page.inner_text("#result-1")
    page.set_viewport_size({"width": 420, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 420

    out = store.files.folder / "pages" / "one.html"
    assert command(capsys, store, "report", "--job", only, "--peak", 500, "--out", out)[0] == 0
    page.goto(out.as_uri())
    assert page.locator("#best a").all_inner_texts() == ["single"] and "500 GFLOP/s" in page.content()


def test_ui_opens_on_the_runs_and_compares_two(store, page):
    job(store, {1: 9e-6, 3: 4e-6}, {1: 9e-6, 3: 4e-6})
    job(store, {1: 9e-6, 7: 2e-6}, {1: 9e-6, 7: 2e-6})
    words = [sys.executable, "-m", "tilewright_pipeline", "ui", "--store", store.uri, "--port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as ui:
        try:
            address = ui.stdout.readline().split()[-1]
            assert {c.laddr.ip for c in psutil.Process(ui.pid).net_connections()} == {"127.0.0.1"}
            for host, status in (("localhost", 200), ("elsewhere.invalid", 403)):
                server = http.client.HTTPConnection(urlsplit(address).netloc)
                server.request("GET", "/", headers={"Host": host})
                assert server.getresponse().status == status
                server.close()
            page.goto(address)
            page.get_by_role("columnheader", name="latency_us").first.wait_for()
            runs = page.get_by_role("row").filter(has_text="squares on llvm")
            for n in range(2):
                runs.nth(n).get_by_role("checkbox").check()
            page.get_by_role("button", name="Compare").click()
            row = page.get_by_role("row").filter(has_text="best.tile")
            assert sorted(row.inner_text().split()) == ["3", "7", "best.tile"]
            assert "latency_us" in page.inner_text("body")
            ui.send_signal(signal.SIGINT)
            assert ui.wait(60) == 0
        finally:
            ui.kill()
