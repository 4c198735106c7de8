"""The comparison of runs, in a real Chromium."""

import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.helpers.browser import open_page
from tests.helpers.compared_runs import write_run
from tests.helpers.replays import HOSTILE, HOSTILE_AS_SHOWN


@pytest.fixture
def runs(tmp_path):
    return [
        write_run(tmp_path / "a", {0: [], 2: [1, 2, 3]}, question=HOSTILE),
        write_run(tmp_path / "b", {0: [], 2: [3, 7]}, question=HOSTILE, group=4),
    ]


def test_the_page_overlays_curves_and_lists_the_tasks_that_only_one_run_solves(cli, runs, browser, tmp_path):
    assert cli("compare", *runs, "--html", tmp_path / "both.html")[0] == 0

    with open_page(browser, (tmp_path / "both.html").as_uri()) as page:
        accuracy = page.locator("figure", has_text="Held-out accuracy")
        assert accuracy.locator("> svg polyline").count() == 2
        assert accuracy.locator(".key span").all_inner_texts() == ["a 0.075", "b 0.05", "at 2"]
        assert "can't be told apart" in page.locator("#tables").inner_text()
        assert page.locator("#rows td:first-child").all_inner_texts() == ["t1", "t2"]

        page.click("#swap")
        page.reload()
        assert page.locator("#rows td").all_inner_texts() == ["t7", f"{HOSTILE_AS_SHOWN} 7", "eval-2-7-0", "eval-2-7-0"]
        assert page.locator("img").count() == 0


def test_watch_on_several_runs_leads_from_a_task_to_its_episode(cli, runs, browser):
    command = [sys.executable, "-m", "agentrl", "watch", *runs, "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            with open_page(browser, url) as page:
                page.locator("#rows tr", has_text="t2").get_by_role("link").last.click()
                expect(page.locator("#name")).to_have_text("b")
                expect(page.locator("#group-name")).to_have_text("Group eval-2-2")
                expect(page.locator(".end.chosen")).to_contain_text("failed")

            status, _, err = cli("watch", runs[0], f"--port={url.rstrip('/').rpartition(':')[2]}")
            assert (status, "--port 0" in err) == (2, True)

            process.terminate()
            assert process.wait(300) == 128 + signal.SIGTERM
        finally:
            process.kill()
