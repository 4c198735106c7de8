"""The comparison of runs, in a real Chromium: as a file, and from agentrl watch."""

import contextlib
import json
import random

import pytest
from playwright.sync_api import expect

from agentrl.rollout.rewards.terms import solves
from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.records import read_metrics
from tests.helpers.browser import open_page, watching
from tests.helpers.compared_runs import column, running, write_run
from tests.helpers.generated_runs import write_generated_run
from tests.helpers.replays import HOSTILE, HOSTILE_AS_SHOWN

PHONE = {"viewport": {"width": 390, "height": 700}}


@pytest.fixture
def sweep(tmp_path):
    return tmp_path / "sweep"


@pytest.fixture(params=["file", "watch"])
def comparison(request, cli, browser, sweep, tmp_path):
    """Opens the comparison of the runs in `sweep`."""

    @contextlib.contextmanager
    def open_comparison(metric=None, **options):
        with contextlib.ExitStack() as stack:
            if request.param == "file":
                flags = [f"--metric={metric}"] if metric else []
                assert cli("compare", sweep, *flags, "--html", tmp_path / "all.html")[0] == 0
                url = (tmp_path / "all.html").as_uri()
            else:
                url = stack.enter_context(watching(sweep, metric=metric))
            page = stack.enter_context(open_page(browser, url, **options))
            page.locator("#results").wait_for()
            yield page

    return open_comparison


def expect_tasks(page, *names):
    expect(page.locator("#rows td:first-child")).to_have_text(list(names))


def is_too_wide(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_a_task_that_one_run_solves_opens_as_both_episodes(comparison, sweep):
    write_run(sweep / "a", {0: [], 2: [1, 2, 3]}, question=HOSTILE)
    write_run(sweep / "b", {0: [], 2: [3, 7]}, question=HOSTILE, group=4)

    with comparison() as page:
        accuracy = page.locator("figure", has_text="Held-out accuracy")
        assert accuracy.locator(".key span").all_inner_texts()[:2] == ["a 0.075", "b 0.05"]
        expect_tasks(page, "t1", "t2", "t7")
        assert page.locator("#kinds b").all_inner_texts() == ["3", "2", "1", "1", "36"]

        page.get_by_role("button", name="Second is better").click()
        page.reload()
        expect(page.locator("#rows td")).to_have_text(["t7", f"{HOSTILE_AS_SHOWN} 7", "failed", "solved"])
        page.get_by_role("button", name="They differ").click()
        page.get_by_role("link", name="t2").click()
        expect(page.locator(".head h3")).to_have_text(["a at step 2", "b at step 2"])
        expect(page.locator(".column .message .text")).to_have_text(["It is right.", "It is wrong."])
        expect(page.locator("#task-name")).to_be_focused()

        page.click("#next")
        expect(page.locator("#position")).to_have_text("3 of 3")
        page.reload()
        expect(page.locator(".column .message .text")).to_have_text(["It is wrong.", "It is right."])
        assert f"{HOSTILE_AS_SHOWN} 7" in page.locator(".shared").inner_text()
        assert page.locator("img").count() == 0


def test_back_and_a_reload_keep_the_place_in_the_list(comparison, sweep):
    write_run(sweep / "a", {2: range(40)})
    write_run(sweep / "b", {2: []}, group=4)

    with comparison() as page:
        link = page.get_by_role("link", name="t35")
        link.scroll_into_view_if_needed()
        place = page.evaluate("scrollY")
        assert place > 500

        for leave in (page.go_back, page.locator("#leave").click):
            link.click()
            page.locator(".parting").wait_for()
            page.click("#next")
            expect(page.locator("#task-name")).to_have_text("Task t36")
            leave()
            expect(link).to_be_focused()
            assert page.evaluate("scrollY") == place

        page.reload()
        expect(link).to_be_focused()
        assert page.evaluate("scrollY") == place


def test_runs_that_are_behind_or_were_changed_are_marked_and_not_taken_for_final(comparison, sweep):
    steps = {0: [], 4: range(5), 8: range(32)}
    write_run(sweep / "done-0", steps)
    write_run(sweep / "done-1", {0: [], 4: range(5)}, finished=False, seed=1)
    write_run(sweep / "resumed", steps | {8: range(30)}, changes=[{"step": 4, "name": "optim.lr", "change": "1 -> 2"}])
    halfway = write_run(sweep / "halfway", {0: [], 4: range(25)}, finished=False, group=4)
    begun = write_run(sweep / "begun", {0: []}, finished=False, group=8)

    with running(halfway), running(begun), comparison() as page:
        runs = [
            "done-0",
            "done-1unfinishedleft out",
            "resumedchanged",
            "halfwayrunning, step 4",
            "begunrunning, step 0",
        ]
        expect(page.locator("#results .run")).to_have_text(runs)
        assert column(page, "results", "final") == ["0.800", "0.750", "-", "-"]
        assert column(page, "results", "so far") == ["", "", "0.625 at step 4", ""]
        assert column(page, "differences", "verdict") == [
            "can't be told apart",
            "so far, at step 4: the second is better, but each has only one seed",
            "not yet tested: begun has no held-out accuracy after step 0",
        ]
        assert "resumed was resumed after step 4 with another optim.lr: 1 -> 2." in page.inner_text("#results")

        page.get_by_role("button", name="Tasks against halfway").click()
        expect(page.locator("#columns small")).to_have_text(["at step 4", "at step 4"])
        expect_tasks(page, *(f"t{number}" for number in range(5, 25)))
        page.select_option("#second", label="begun")
        expect(page.locator("#count")).to_contain_text("begun has no held-out accuracy after step 0")


@pytest.mark.parametrize("metric", ["accuracy", "reward"])
def test_all_that_is_shown_of_generated_runs_is_what_they_store(comparison, sweep, metric):
    episodes = {}
    for seed in range(3):
        name = f"run{seed}"
        episodes[name] = write_generated_run(sweep / name, seed, steps=4, groups=1, size=2, held_out=18, every=2)
        (sweep / name / "config.yaml").write_text(json.dumps({"batch": seed + 1}))

    def score(episode):
        return episode.reward if metric == "reward" else solves(episode)

    with comparison(metric) as page:
        names = page.locator("#results .run").all_inner_texts()
        stored = {
            name: [line[metric] for line in read_metrics(sweep / name) if line["phase"] == "eval"] for name in names
        }
        finals = [stored[name][-1] for name in names]
        assert finals == sorted(finals, reverse=True)
        for heading, values in [("final", finals), ("best", [max(stored[name]) for name in names])]:
            assert list(map(float, column(page, "results", heading))) == pytest.approx(values, abs=5e-4)
        differences = [finals[0] - other for other in finals[1:]]
        assert list(map(float, column(page, "differences", "difference"))) == pytest.approx(differences, abs=5e-4)

        curves = page.locator("figure", has_text=f"Held-out {metric}")
        for place, key in enumerate(["Home", "ArrowRight", "ArrowRight"]):
            curves.get_by_role("slider").press(key)
            read = dict(entry.split() for entry in curves.locator(".key span").all_inner_texts()[:3])
            assert {name: float(read[name]) for name in names} == {
                name: float(f"{stored[name][place]:.3g}") for name in names
            }

        for pair in [names[:2], names[:0:-1]]:
            page.select_option("#first", label=pair[0])
            page.select_option("#second", label=pair[1])
            played = [[episodes[name][f"eval-4-{number}-0"] for name in pair] for number in range(18)]
            differing = {f"{a.task.env}/{a.task.id}": (a, b) for a, b in played if score(a) != score(b)}
            expect_tasks(page, *differing)

            task = random.Random(0).choice(list(differing))
            page.get_by_role("link", name=task).click()
            page.locator(".parting").wait_for()
            for side, episode in enumerate(differing[task]):
                shown = page.locator(".shared").text_content() + page.locator(".column").nth(side).text_content()
                for branch in (*episode.earlier_branches, episode):
                    assert all(printable(message["content"] or "") in shown for message in branch.messages)
            page.go_back()


def test_the_results_are_in_sight_however_many_settings_differ_and_the_headline_names_rows(comparison, sweep):
    write_run(sweep / "a", {0: [], 2: range(30)})
    write_run(sweep / "b", {0: [], 2: range(29)}, group=4)
    others = {"model": "m" * 40, "data": "d" * 40, "steps": 9, "batch": 3, "eval": {"data": "e" * 40, "every": 2}}
    write_run(sweep / "c", {0: [], 2: range(29)}, finished=False, **others)

    with comparison(viewport={"width": 1280, "height": 720}) as page:
        expect(page.locator("#headline")).to_contain_text("Not told apart from b. Not told apart from c so far.")
        assert page.locator("#results .scroll").evaluate("table => table.scrollWidth > table.clientWidth")
        for heading in ("final", "so far"):
            expect(page.locator(f'#results td[data-label="{heading}"]').last).to_be_in_viewport(ratio=1)
        assert column(page, "results", "batch")[-1] == "3"
        assert page.locator(".key").first.locator("b").all_inner_texts() == ["0.75", "0.725", "0.725"]


def test_long_names_and_values_stay_apart_and_fit_a_phone(comparison, sweep):
    for word in ("first", "other"):
        write_run(
            sweep / f"{'long' * 15}{word}{'name' * 15}", {2: [len(word), ord(word[0]) % 40]}, data=f"/{word}/{'x' * 60}"
        )

    with comparison(**PHONE) as page:
        assert len(set(column(page, "results", "data"))) == 2
        assert all(len(name) == 125 for name in page.locator("#results .run").all_inner_texts())
        page.locator("#rows a").first.wait_for()
        assert page.evaluate("[...document.querySelectorAll('td, th')].every((e) => e.scrollWidth <= e.clientWidth)")
        assert not is_too_wide(page)
        page.locator("#rows a").first.click()
        page.locator(".parting").wait_for()
        assert not is_too_wide(page)


def test_a_file_keeps_the_tasks_that_differ_and_says_what_it_leaves_out(cli, browser, sweep, tmp_path, monkeypatch):
    monkeypatch.setattr("agentrl.report.comparison_data.MAX_EPISODES", 2)
    write_run(sweep / "a", {2: [39]})
    write_run(sweep / "b", {2: []}, group=4)
    assert cli("compare", sweep, "--html", tmp_path / "all.html")[0] == 0

    with open_page(browser, (tmp_path / "all.html").as_uri()) as page:
        page.get_by_role("link", name="t39").click()
        page.locator(".parting").wait_for()
        page.click("#leave")
        page.get_by_role("button", name="Neither solves").click()
        page.fill("#search", "task 17")
        expect_tasks(page, "t17")
        page.get_by_role("link", name="t17").click()
        expect(page.locator("#episodes")).to_contain_text("This file leaves out the episode of a")


def test_of_many_rows_the_curves_are_of_those_that_are_ticked(comparison, sweep):
    for number in range(10):
        write_run(sweep / f"r{number}", {2: range(number)}, batch=number + 1)

    with comparison() as page:
        expect(page.locator("#drawn")).to_contain_text("8 of 10 rows")
        page.get_by_label("Draw the curves of r9").uncheck()
        page.get_by_label("Draw the curves of r0").check()
        page.reload()
        legend = page.locator("figure", has_text="Held-out accuracy").locator(".key span:has(svg)")
        expect(legend).to_have_text([f"r{number} {number / 40:g}" for number in (0, *range(2, 9))])
        assert len({line.get_attribute("stroke") for line in legend.locator("polyline").all()}) == 8
