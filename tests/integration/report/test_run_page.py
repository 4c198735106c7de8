"""The overview of a run, in a real Chromium: as a file, and from agentrl watch."""

import json
import re
import shutil
from collections import defaultdict
from statistics import fmean, stdev

import filelock
import pytest
import requests
from playwright.sync_api import expect

from agentrl import StopReason
from agentrl.rollout.rewards.terms import solves
from agentrl.runs.episodes import read_stored
from agentrl.runs.records import episode_files
from tests.helpers.browser import open_page, watching
from tests.helpers.compared_runs import running, write_run
from tests.helpers.files import read_lines, write_rows
from tests.helpers.generated_runs import ERRORS, write_generated_run
from tests.helpers.replays import shown_ids
from tests.helpers.run_page import (
    cells,
    edit_episodes,
    edit_lines,
    expect_episode,
    expect_rows,
    from_file,
    is_rounded,
    open_episode,
    open_tree,
)

NUMBER = r"[-+]?\d[\d.]*(?:e-\d+)?(?<!\.)"


def chart(page, title):
    return page.locator("figure", has=page.get_by_text(title, exact=True))


def test_the_report_opens_with_the_gain_its_interval_and_what_went_wrong(report, tmp_path):
    run = tmp_path / "run"
    episodes = write_generated_run(run, steps=6, held_out=40, envs=["shop", "sums"])

    def with_troubles(lines):
        for line in lines[1:6]:
            line["skipped_updates"] = line["step"]
        lines[4]["rolled_back_to"] = 2

    edit_lines(run / "metrics.jsonl", with_troubles)
    before, after = ([solves(episodes[f"eval-{step}-{task}-0"]) for task in range(40)] for step in (0, 6))
    gains = [last - first for first, last in zip(before, after, strict=True)]
    half_width = 1.959964 * stdev(gains) / 40**0.5

    with report(run) as page:
        assert page.inner_text("#learning h2") == "It learned"
        shown = re.findall(NUMBER, page.inner_text("#headline") + " " + page.inner_text("#gain"))
        gain = fmean(gains)
        values = [fmean(before), fmean(after), gain, 40, 95, gain - half_width, gain + half_width]
        assert all(is_rounded(text, value) for text, value in zip(shown, values, strict=True))
        assert f"{gains.count(1)} got better and {gains.count(-1)} worse" in page.inner_text("#learning")
        assert "--resume --out RUN --steps 12" in page.inner_text("#advice")

        expect(page.locator(".warning", has_text="not finite")).to_have_text(
            "Steps 1, 2, 3, 4, 5. At the last: skipped 5 updates whose gradient was not finite."
        )
        expect(page.locator(".warning", has_text="collapsed")).to_contain_text("Step 4: ")
        hinted = {each.split("-")[1] for each, episode in episodes.items() if episode.hint}
        assert f"a hint in {len(hinted)} steps" in page.inner_text("#warnings")

        line = read_lines(run / "metrics.jsonl")[4]
        titles = {"lr": "Learning rate", "update_kl": "How far each step moved (KL)"}
        for metric, title in (titles | {"hinted": "Groups with a hint or a search"}).items():
            figure = chart(page, title)
            assert figure.locator(".roll-back").count() == 1
            for _ in range(2):
                figure.locator("> svg").press("ArrowLeft")
            value, *rest = figure.locator(".key > span").all_inner_texts()
            assert is_rounded(value.removeprefix(f"{metric} "), line[metric])
            assert rest == ["rolled back to step 2", "at 4"]

        page.locator("#warnings a", has_text=f"{after.count(False)} of 40 failed").click()
        expect_rows(page, *[f"eval-6-{task}-0" for task in range(40) if not after[task]])


@pytest.mark.parametrize(("report", "seed"), [("file", 2), ("watch", 3)], indirect=["report"])
def test_every_row_and_every_count_of_failures_is_that_of_the_stored_episodes(report, seed, tmp_path, cli):
    run = tmp_path / "run"
    episodes = write_generated_run(run, seed, groups=6, size=5)
    advantages = {each.id: each.line["advantage"] for file in episode_files(run) for each in read_stored(file.path)}
    outcomes = {True: "succeeded", False: "failed", None: ""}
    kinds = dict(zip(ERRORS, ["no shelf … in …", "Error: card declined"], strict=True))

    lines = defaultdict(list)
    for episode_id, episode in episodes.items():
        results = {message["content"] for branch in episode.branches for message in branch.messages}
        stops = {episode.stop} | {branch.stop for branch in episode.branches} - {StopReason.DONE}
        tools = {call.name or "write_file" for call in episode.calls} or {"(no call)"}
        errors = {kinds[error] for error in results & set(kinds)} | {call.error for call in episode.calls if call.error}
        labels = {"stop": stops, "error": errors, "env": [episode.task.env]}
        labels["tool"] = tools | ({"(malformed)"} if "write_file" in tools else set())
        labels["task"] = [f"{episode.task.env}: {episode.task.id} ({episode_id.partition('-')[0]})"]
        for kind, own in labels.items():
            for label in () if episode.hint else own:
                lines[kind, label].append(episode)

    with report(run) as page:
        rows = []
        while len(rows) < len(episodes):
            rows += cells(page, "#rows tr")
            page.locator("#row-pages button").last.click(force=True)
        assert [row[0] for row in rows] == list(episodes)
        for episode_id, reward, advantage, outcome, *_ in rows:
            episode = episodes[episode_id]
            assert is_rounded(reward, episode.reward)
            assert is_rounded(advantage, advantages[episode_id]) if advantage else advantages[episode_id] is None
            assert outcome == ("hinted" if episode.hint else outcomes[solves(episode)])

        page.locator("#by-task").get_by_role("button", name="6 more").click()
        for kind in ("tool", "error", "stop", "task", "env"):
            for label, count, failed, reward in cells(page, f"#by-{kind} tbody tr"):
                own = lines.pop((kind, label))
                judged = [solves(episode) for episode in own if solves(episode) is not None]
                assert (count, failed) == (str(len(own)), f"{judged.count(False)} of {len(judged)}" if judged else "")
                assert is_rounded(reward, fmean(episode.reward for episode in own))
        assert not lines

        page.select_option("#env", "coder")
        page.select_option("#stop", "length")
        own = {each: episode for each, episode in episodes.items() if episode.task.env == "coder"}
        cut = [each for each, episode in own.items() if StopReason.LENGTH in [part.stop for part in episode.branches]]
        assert any(own[each].stop is StopReason.DONE for each in cut)
        expect_rows(page, *cut)
        assert set(cut) < set(shown_ids(cli("replay", run, "--stop=length", "--limit=0")[1]))

        # An agent that returns only a number
        assert page.inner_text("#failure-count").startswith(f"In env coder: Nothing says whether {len(own)} episodes")
        assert "failed" not in page.inner_text("#failures")
        assert "Error: card declined" in page.inner_text("#by-error")


@from_file
def test_the_table_searches_sorts_and_filters(run, report):
    with report(run) as page:
        assert page.title() == "run · agentrl"
        assert page.locator("#rows tr").count() == 8
        page.fill("#search", "TALLY is 5")
        expect_rows(page, "train-1-0-0", "train-2-0-0")

        page.fill("#search", "")
        page.get_by_role("button", name="Reward").click()
        assert page.locator("#rows td").first.inner_text() == "train-1-0-3"

        page.select_option("#stop", "length")
        page.fill("#step", "2")
        expect_rows(page, "train-2-0-3")


def test_the_address_and_the_place_in_the_list_outlast_back_and_a_reload(run, report):
    listed = ("train-1-0-0", "train-1-0-1", "train-2-0-0", "train-2-0-1")
    with report(run, viewport={"width": 1000, "height": 400}) as page:
        page.select_option("#tool", "tally")
        page.locator("#search").press_sequentially("is 2")
        row = page.locator('#rows tr[data-key="train-1-0-1"]')
        row.scroll_into_view_if_needed()
        place = page.evaluate("scrollY")
        assert place > 400

        open_episode(page, "train-1-0-1")
        expect(page.locator("#episode-name")).to_be_focused()
        expect(page.locator("#episode .head")).to_be_in_viewport()
        other_tab = page.context.new_page()
        other_tab.goto(page.url)
        expect_episode(other_tab, "train-1-0-1")
        other_tab.click("#leave")
        expect_rows(other_tab, *listed)
        other_tab.close()

        page.go_back()
        expect(page.locator("#rows .chosen td:first-child")).to_have_text("train-1-0-1")
        for move in (lambda: None, page.reload):
            move()
            expect(row).to_be_focused()
            assert page.evaluate("scrollY") == place
            expect(page.locator("#search")).to_have_value("is 2")
            expect_rows(page, *listed)

        page.go_forward()
        expect_episode(page, "train-1-0-1")
        page.click("#later")
        expect_episode(page, "train-2-0-0")
        expect(page.locator("#position")).to_have_text("3 of 4")


def with_an_error(lines):
    """The second episode calls tally_up, whose name contains that of another tool, and gets an error."""
    lines[1] |= json.loads(json.dumps(lines[1]).replace('"name": "tally"', '"name": "tally_up"'))
    result = {"role": "tool", "content": '{"error": "no shelf 12 in \'Lyon\'"}'}
    lines[1]["messages"].insert(-1, result)


@from_file
def test_filters_are_exact_and_failures_lead_to_their_episodes(run, report):
    edit_episodes(run, 1, with_an_error)
    evaluation = (run / "episodes/train-000002.jsonl").read_text().replace('"train-2-', '"eval-2-')
    (run / "episodes/eval-000002.jsonl").write_text(evaluation)

    with report(run) as page:
        page.select_option("#tool", "tally")
        page.select_option("#phase", "train")
        expect_rows(page, "train-1-0-0", "train-2-0-0", "train-2-0-1")
        page.click("#clear")
        page.fill("#search", "lyon")
        expect_rows(page, "train-1-0-1")

        assert page.locator("#failure-count").inner_text() == "9 of 12 episodes failed."
        page.locator("#by-error a", has_text="no shelf … in …").click()
        expect_rows(page, "train-1-0-1")
        assert page.locator("#by-tool tr", has_text="2 of 5").locator("a").first.inner_text() == "tally"
        page.locator("#by-tool a", has_text="2 of 5").click()
        expect_rows(page, "train-2-0-1", "eval-2-0-1")
        page.locator("#by-stop a", has_text="length").click()
        expect_rows(page, "train-1-0-3", "train-2-0-3", "eval-2-0-3")
        page.locator("#by-task tr", has_text="sum (train)").get_by_text("3 of 4").click()
        expect_rows(page, "train-1-0-1", "train-1-0-2", "train-1-0-3")
        assert page.locator("img").count() == 0
        page.click("#clear")
        assert page.locator("#by-task a", has_text="3 of 4").count() == 3  # one id is in both phases


@from_file
def test_errors_that_repeat_an_argument_count_as_one(run, report):
    def with_errors(lines):
        for line, name in zip(lines, ["Ada Lind", "Bo (Moss", "no", "mem"], strict=True):
            call = {"function": {"name": "find", "arguments": {"name": name, "limit": 2}}}
            result = {"role": "tool", "content": f"Error: no such member: {name}"}
            line["messages"][-1:-1] = [{"role": "assistant", "content": "", "tool_calls": [call]}, result]

    edit_episodes(run, 2, with_errors)
    with report(run) as page:
        counts = {label: count for label, count, *_ in cells(page, "#by-error tbody tr") if "member" in label}
        assert counts == {"Error: no such member: …": "3", "Error: no such member: no": "1"}
        assert "3 of 4 met “Error: no such member: …”" in page.inner_text("#warnings")


@pytest.mark.parametrize(("report", "every", "step"), [("file", 5, 5), ("watch", 24, 12)], indirect=["report"])
def test_a_run_under_way_says_when_it_is_next_evaluated_and_what_its_failures_are_of(report, every, step, tmp_path):
    run = write_run(tmp_path / "run", {0: range(10)}, finished=False, steps=12, eval={"every": every})
    with running(run), report(run) as page:
        assert f"next evaluation, at step {step} of 12" in page.inner_text("#advice")
        assert "at step 0, before training:\n30 of 40 failed" in page.inner_text("#warnings")
        is_file = page.url.startswith("file:")
        assert page.inner_text("#status") == ("running when this file was written" if is_file else "still running")


@from_file
def test_a_task_that_was_solved_in_between_is_not_called_never_solved(report, tmp_path):
    with report(write_run(tmp_path / "run", {0: [], 2: range(40), 4: range(10)})) as page:
        changes = ["10 now solved", "0 no longer solved", "30 failed both times", "0 solved both times"]
        expect(page.locator("#changes button")).to_have_text(changes)


@from_file
def test_a_phone_shows_each_episodes_outcome_without_scrolling_sideways(run, report):
    with report(run, viewport={"width": 390, "height": 700}) as page:
        page.locator("#columns").evaluate("row => row.scrollIntoView({ block: 'center', inline: 'start' })")
        for cell in page.locator("#columns th, #rows tr:first-child td").all():
            if cell.evaluate("cell => cell.cellIndex") < 4:
                expect(cell).to_be_in_viewport(ratio=0.99)
                assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")


@from_file
def test_a_killed_run_of_one_step_that_never_succeeds(run, report):
    evaluations = [{"phase": "eval", "step": step, "accuracy": 0.0, "reward": 0.0, "rows": 4} for step in (0, 1)]
    write_rows(run / "metrics.jsonl", [evaluations[0], read_lines(run / "metrics.jsonl")[0], evaluations[1]])

    with report(run) as page:
        assert page.locator("#summary").inner_text().startswith("1 step ·")
        assert page.locator("#status").inner_text().startswith("unfinished")
        assert page.inner_text("#headline") == "0 → 0"
        assert "there is no interval" in page.inner_text("#learning")
        assert "--resume" in page.inner_text("#advice")
        figure = chart(page, "Held-out accuracy")
        assert "accuracy 0" in figure.locator(".key").inner_text()
        corners = figure.locator("> svg polyline").get_attribute("points").split()
        assert len(corners) == 2
        assert len({corner.split(",")[1] for corner in corners}) == 1


@from_file
def test_a_long_curve_says_that_it_is_averaged_and_a_finger_reads_each_steps_own_value(run, report):
    first = read_lines(run / "metrics.jsonl")[0]
    rewards = [-0.007 - (step * 7 % 10) * 1.23456e-5 for step in range(1, 1601)]
    lines = [first | {"step": step, "reward": reward, "lr": 0.090354} for step, reward in enumerate(rewards, 1)]
    write_rows(run / "metrics.jsonl", lines)

    with report(run, viewport={"width": 390, "height": 700}, has_touch=True) as page:
        figure = chart(page, "Reward")
        assert "means of up to 4 steps" in figure.locator(".chart-note").inner_text()
        for x in (100, 151, 202):
            figure.locator("> svg").tap(position={"x": x, "y": 50})
            value, step = re.findall(NUMBER, figure.locator(".key").inner_text())
            assert int(step) < 1600
            assert is_rounded(value, rewards[int(step) - 1])
            assert abs(float(value) - rewards[int(step) - 1]) < 1e-6

        ticks = figure.locator(".tick")
        labels = [float(label) for label in ticks.all_text_contents()]
        assert labels == sorted(set(labels))
        assert labels[0] <= min(rewards) < max(rewards) <= labels[-1] < 0
        assert ticks.evaluate_all("ticks => ticks.every((tick) => tick.getBBox().x >= 0)")  # with their minus signs
        assert "lr 0.0904" in chart(page, "Learning rate").locator(".key").inner_text()


@from_file
def test_the_keyboard_reads_charts_and_opens_episodes(run, report):
    with report(run) as page:
        chart(page, "Reward").locator("> svg").focus()
        page.keyboard.press("Tab")
        terms = chart(page, "Reward terms")
        expect(terms.locator("> svg")).to_be_focused()
        assert "🦊 2" in terms.locator(".key").inner_text()
        page.keyboard.press("ArrowLeft")
        assert "🦊 1" in terms.locator(".key").inner_text()
        assert terms.locator("> svg").get_attribute("aria-valuetext").startswith("step 1: answer")

        page.locator("#rows tr").first.focus()
        page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        expect_episode(page, "train-1-0-1")


# The lowest contrast of any text, by WCAG's formula. A canvas blends each one's backgrounds.
LOWEST_CONTRAST = """() => {
  const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((v) => v / 255)
      .map((v) => (v <= 0.03928 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const hasText = (e) => [...e.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
  return Math.min(...[...document.querySelectorAll("body :not(script, option)")].filter(hasText).map((e) => {
    const backgrounds = [];
    for (let at = e; at; at = at.parentElement) backgrounds.unshift(getComputedStyle(at).backgroundColor);
    const style = getComputedStyle(e);
    const pair = [luminance(backgrounds), luminance([e instanceof SVGElement ? style.fill : style.color])];
    return Math.max(...pair) / Math.min(...pair);
  }));
}"""


@from_file
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(report, scheme, tmp_path):
    write_generated_run(tmp_path / "run", turns=12)
    with report(tmp_path / "run", color_scheme=scheme) as page:
        for place in ({}, {"episode": "train-1-0-0", "beside": "train-1-0-1"}, {"beside": "", "view": "tree"}):
            page.evaluate("place => address.go(place)", place)
            assert page.evaluate(LOWEST_CONTRAST) >= 4.5


def enlarge(run, steps, groups):
    """Fills the run with copies of its first group and its first line of metrics."""
    members = read_lines(run / "episodes/train-000001.jsonl")
    metrics = read_lines(run / "metrics.jsonl")[0]

    # Replacing marks in one text is far faster than encoding each line.
    template = ""
    for index, line in enumerate(members):
        template += json.dumps(line | {"id": f"train-@STEP-@GROUP-{index}", "group": "@GROUP"}) + "\n"
    template = template.replace('"@GROUP"', "@GROUP")
    step_template = "".join(template.replace("@GROUP", str(group)) for group in range(groups))

    for step in range(1, steps + 1):
        (run / f"episodes/train-{step:06d}.jsonl").write_text(step_template.replace("@STEP", str(step)))
    write_rows(run / "metrics.jsonl", [metrics | {"step": step} for step in range(1, steps + 1)])


def test_the_last_steps_of_a_long_run_open(run, report):
    enlarge(run, steps=1300, groups=2)
    with report(run) as page:
        for step in (1300, 1299, 1250):
            page.fill("#step", str(step))
            open_episode(page, f"train-{step}-1-1")
            open_tree(page)
            assert page.locator(".sampled").count() > 0
            page.go_back()


def test_the_report_on_100_000_episodes_stays_small_and_says_what_it_leaves_out(cli, run, browser, tmp_path):
    enlarge(run, steps=500, groups=50)
    file = tmp_path / "report.html"
    status, _, _ = cli("replay", run, "--html", file)
    assert status == 0
    assert file.stat().st_size < 15e6

    with open_page(browser, file.as_uri()) as page:
        expect(page.locator("#row-pages span")).to_have_text("1 to 25 of 100,000")
        assert page.locator("*").count() < 3000

        whole = re.search(r"whole conversations of ([\d,]+)", page.inner_text("#left-out"))[1]
        assert 10_000 < int(whole.replace(",", "")) < 100_000
        page.fill("#search", "train-500-49-")
        open_episode(page, "train-500-49-0")
        assert "It is 5." in page.inner_text("#episode")

    shutil.rmtree(run)


def test_watch_follows_a_run_and_lists_all_of_a_step_of_a_large_one(run, browser, monkeypatch):
    monkeypatch.setattr("agentrl.report.index.MAX_ROWS", 10)
    narrow = {"width": 700, "height": 700}
    with filelock.FileLock(run / ".lock"), watching(run) as url, open_page(browser, url, viewport=narrow) as page:
        expect(page.locator("#status")).to_contain_text("still running")
        row = page.locator('#rows tr[data-key="train-1-0-1"]')
        row.focus()
        row.locator("td").nth(6).evaluate("cell => getSelection().selectAllChildren(cell)")
        page.locator(".scroll").evaluate("table => table.scrollTo(120, 0)")

        enlarge(run, steps=6, groups=2)
        expect(page.locator("#summary")).to_have_text("6 steps · 48 episodes")
        expect(page.locator("#row-pages span")).to_have_text("1 to 10 of 10")
        expect(row).to_be_focused()
        assert page.evaluate("String(getSelection())").strip() == "Add 2 and 3."
        assert page.locator(".scroll").evaluate("table => table.scrollLeft") == 120
        page.fill("#step", "4")
        open_episode(page, "train-4-1-3")

        write_rows(run / "run.json", [read_lines(run / "run.json")[0] | {"finished": 6}])
        expect(page.locator("#status")).to_have_text("finished")


def test_watch_serves_only_its_pages_and_only_under_a_local_name(run):
    with watching(run) as url:
        assert url.startswith("http://127.0.0.1:")
        assert requests.get(f"{url}data", headers={"Host": "elsewhere.test"}).status_code == 403
        assert requests.get(f"{url}run.json").status_code == 404
        assert requests.get(f"{url}tree", {"group": "../run"}).json() == {"tree": None}
        version = requests.get(f"{url}data").json()["version"]
        assert requests.get(f"{url}data", {"known": version}).status_code == 204
