"""agentrl watch, in a real Chromium, while runs come, change and go."""

import contextlib
import shutil
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.helpers.browser import open_page, watching
from tests.helpers.compared_runs import running, write_run


@pytest.fixture
def sweep(tmp_path):
    write_run(tmp_path / "sweep/a", {0: [], 2: [1, 2, 3]})
    write_run(tmp_path / "sweep/b", {0: [], 2: [3]}, group=4)
    return tmp_path / "sweep"


def expect_runs(page, *labels):
    expect(page.locator("#results .run")).to_have_text(list(labels))


def expect_replies(page, *replies):
    expect(page.locator("#episodes .message[data-turn] .text")).to_have_text(list(replies))


def test_the_command_waits_for_a_sweep_and_leads_from_a_task_to_a_runs_report(cli, browser, tmp_path):
    sweep = tmp_path / "sweep"
    command = [sys.executable, "-m", "agentrl", "watch", sweep / "*", "--port=0", "--metric=accuracy", "--at=best"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            with open_page(browser, url) as page:
                expect(page.locator("#headline")).to_contain_text("Waiting for a run")
                write_run(tmp_path / "later/a", {2: [1]})
                write_run(tmp_path / "later/b #?%", {1: [1, 2], 2: []}, group=4)
                (tmp_path / "later").rename(sweep)
                expect_runs(page, "b #?%", "a")

                page.get_by_role("link", name="t2").click()
                page.get_by_role("link", name="b #?% at step 1").click()
                expect(page.locator("#name")).to_have_text("b #?%")
                assert "episode=eval-1-2-0" in page.url

            status, _, err = cli("watch", sweep, f"--port={urlsplit(url).port}")
            assert (status, "--port 0" in err) == (2, True)

            process.terminate()
            assert process.wait(300) == 128 + signal.SIGTERM
        finally:
            process.kill()


def test_a_run_that_is_watched_before_its_start_gets_its_report(browser, tmp_path):
    with watching(tmp_path / "run") as url, open_page(browser, url) as page:
        expect(page.locator("#headline")).to_contain_text("Waiting for a run")
        write_run(tmp_path / "run", {2: [1]})
        expect(page.locator("#name")).to_have_text("run")


def test_a_run_that_is_deleted_killed_or_damaged_is_marked_and_the_rest_go_on(browser, sweep):
    for name in ("damaged", "deleted"):
        shutil.copytree(sweep / "b", sweep / name)
    (sweep / "killed").mkdir()

    with watching(sweep) as url, open_page(browser, url) as page:
        with running(sweep / "killed"):
            expect_runs(page, "a", "b", "damaged", "deleted", "killedstarting")
        (sweep / "killed/.lock").touch()  # as a killed process leaves it
        shutil.rmtree(sweep / "deleted")
        (sweep / "damaged/metrics.jsonl").write_text("{]\n")
        write_run(sweep / "b", {0: [], 2: range(9)}, group=4)

        expect_runs(page, "b", "a", "damageddamaged", "deleteddeleted", "killedfailed to start")
        assert "metrics.jsonl:1: this line is damaged" in page.inner_text("#results .notes")
        assert page.inner_text("#trouble") == ""


def test_news_keeps_the_colours_the_focus_the_selection_and_the_sideways_scroll(browser, sweep):
    wide = {"data": "d" * 40, "model": "m" * 40, "env": "e" * 40}
    write_run(sweep / "c", {0: [], 2: []}, **wide)
    colours = "Object.fromEntries([...document.querySelectorAll('figure:first-child .key span:has(svg)')].map("
    colours += "(entry) => [entry.textContent[0], entry.querySelector('polyline').getAttribute('stroke')]))"

    with watching(sweep) as url, open_page(browser, url, viewport={"width": 760, "height": 900}) as page:
        expect_runs(page, "a", "b", "c")
        before = page.evaluate(colours)
        assert len(set(before.values())) == 3
        page.locator("#results td", has_text="m" * 40).dblclick()
        page.get_by_label("Draw the curves of b").focus()
        page.evaluate("""() => new Promise((onscroll) => {
            Object.assign(document.querySelector('#results .scroll'), { onscroll }).scrollLeft = 33;
        }).then(() => {})""")

        write_run(sweep / "c", {0: [], 2: [], 4: range(30)}, **wide)
        shutil.rmtree(sweep / "a")
        expect_runs(page, "c", "b", "adeleted")

        assert page.evaluate(colours) == {"b": before["b"], "c": before["c"]}
        expect(page.get_by_label("Draw the curves of b")).to_be_focused()
        assert page.evaluate("getSelection().toString()").strip() == "m" * 40
        assert page.locator("#results .scroll").evaluate("(table) => table.scrollLeft") == 33


def test_an_old_link_opens_its_own_run_or_none(browser, sweep, tmp_path):
    with watching(sweep) as url, open_page(browser, url) as page:
        report = url.removesuffix("/") + page.get_by_role("link", name="b", exact=True).get_attribute("href")
        page.get_by_role("link", name="t1").click()
        page.locator(".parting").wait_for()
        pair = page.url

    for name in "ab":
        write_run(tmp_path / "other" / name, {2: [1]}, question="Other")
    port = urlsplit(url).port
    with watching(tmp_path / "other", sweep, port=port), open_page(browser, report) as page:
        expect(page.locator("#name")).to_have_text("sweep/b")
        page.goto(pair)
        expect(page.locator(".head h3")).to_have_text(["sweep/a at step 2", "sweep/b at step 2"])

    shutil.rmtree(sweep / "b")
    write_run(sweep / "b", {0: [], 2: [1]}, group=4)
    with watching(sweep, port=port), open_page(browser, report, requests_may_fail=True) as page:
        expect(page.locator("#trouble")).to_contain_text("deleted, moved, replaced or damaged")
        assert page.inner_text("#name") == ""
        page.locator("#trouble a").click()
        expect_runs(page, "a", "b")
        page.goto(pair)
        expect(page.locator("#episodes")).to_have_text("The run of this link, b, is not here, or is another one now.")

    with watching(sweep / "a", port=port), open_page(browser, f"{url}#episode=eval-2-1-0") as page:
        expect(page.locator("#name")).to_have_text("a")
        assert "eval-2-1-0" not in page.url


def test_an_open_pair_follows_a_roll_back_and_its_old_link_says_so(browser, sweep):
    with watching(sweep) as url, open_page(browser, url) as page:
        page.get_by_role("link", name="t1").click()
        expect_replies(page, "It is right.", "It is wrong.")
        old_link = page.url

        write_run(sweep / "b", {0: []}, finished=False, group=4)
        expect(page.locator("#episodes")).to_contain_text("b has no held-out accuracy at step 2")
        write_run(sweep / "b", {0: [], 2: [1]}, group=4)
        expect_replies(page, "It is right.")
        expect(page.locator(".notice")).to_contain_text("The step was done again")

        with open_page(browser, old_link) as later:
            expect(later.locator(".notice")).to_contain_text("The episode of this link is gone")
            assert later.locator(".message").count() == 0
            later.locator(".notice button").click()
            expect_replies(later, "It is right.")
            assert later.url == page.url


def test_the_page_says_that_the_server_is_away_and_recovers(browser, sweep):
    with contextlib.ExitStack() as first_server, contextlib.ExitStack() as tab:
        url = first_server.enter_context(watching(sweep))
        page = tab.enter_context(open_page(browser, url, requests_may_fail=True))
        link = page.get_by_role("link", name="t1")
        link.wait_for()
        first_server.close()

        link.click()
        expect(page.locator("#episodes")).to_have_text("This could not be loaded.")
        expect(page.locator("#trouble")).to_contain_text("agentrl watch does not answer")
        expect(page.locator("#trouble")).to_be_in_viewport()

        with watching(sweep, port=urlsplit(url).port):
            expect_replies(page, "It is right.", "It is wrong.")
            expect(page.locator("#trouble")).to_be_empty()
