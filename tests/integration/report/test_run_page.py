"""The report on a run, in a real Chromium: as a file, and from agentrl watch."""

import contextlib
import json
import re
import shutil

import filelock
import pytest
import requests
from playwright.sync_api import expect

from agentrl.report.trees import MAX_DETAILED_EPISODES
from tests.helpers.browser import open_page, watching
from tests.helpers.files import read_lines, write_rows
from tests.helpers.replays import HOSTILE_AS_SHOWN, write_scripted_run


@pytest.fixture(scope="module")
def scripted_run(tiny, tmp_path_factory):
    return write_scripted_run(tmp_path_factory.mktemp("scripted"), tiny())


@pytest.fixture
def run(scripted_run, tmp_path):
    return shutil.copytree(scripted_run, tmp_path / "run")


@pytest.fixture(params=["file", "watch"])
def report(request, cli, browser, tmp_path):
    """Opens the report on a run."""

    @contextlib.contextmanager
    def open_report(run, **options):
        with contextlib.ExitStack() as stack:
            if request.param == "file":
                assert cli("replay", run, "--html", tmp_path / "report.html")[:2] == (0, "")
                url = (tmp_path / "report.html").as_uri()
            else:
                url = stack.enter_context(watching(run))
            page = stack.enter_context(open_page(browser, url, **options))
            page.locator(".end.chosen").wait_for()
            yield page

    return open_report


def open_episode(page, episode_id):
    page.locator("#rows tr", has_text=episode_id).click()
    expect_episode(page, episode_id)


def expect_episode(page, episode_id):
    group, _, member = episode_id.rpartition("-")
    expect(page.locator("#group-name")).to_have_text(f"Group {group}")
    expect(page.locator(".end.chosen")).to_contain_text(re.compile(rf"rollout ([\d, ]*, )?{member}"))


def expect_rows(page, *episode_ids):
    expect(page.locator("#rows td:first-child")).to_have_text(list(episode_ids))


def edit_episodes(run, step, change):
    path = run / f"episodes/train-{step:06d}.jsonl"
    lines = read_lines(path)
    change(lines)
    write_rows(path, lines)


def test_the_report_shows_curves_a_groups_tree_and_a_table_to_search_sort_and_filter(run, report):
    with report(run) as page:
        assert page.locator("figcaption").all_inner_texts()[:2] == ["Reward", "Reward terms"]
        assert page.locator("#rows tr").count() == 8

        open_episode(page, "train-2-0-1")
        assert page.locator(".end.chosen").inner_text().endswith("rollout 1")
        left_edges = {round(end.bounding_box()["x"]) for end in page.locator(".end").all()}
        assert len(left_edges) == 4  # side by side

        tokens = page.locator(".sampled")
        sampled = "".join(tokens.all_text_contents())
        assert sampled.count('{"n": 2}') == 1
        assert sampled.count("🦊") == 2
        assert "tool_response" not in sampled
        assert tokens.first.get_attribute("title").startswith("log-prob -1,")
        assert tokens.first.evaluate("e => getComputedStyle(e).backgroundColor") != "rgba(0, 0, 0, 0)"

        assert HOSTILE_AS_SHOWN in sampled
        assert page.locator("img").count() == 0
        assert page.title() == "run · agentrl"

        page.fill("#search", "TALLY is 5")
        assert page.locator("#rows td:first-child").all_inner_texts() == ["train-1-0-0", "train-2-0-0"]

        page.fill("#search", "")
        page.get_by_role("button", name="Reward").click()
        assert page.locator("#rows td").first.inner_text() == "train-1-0-3"

        page.select_option("#stop", "length")
        page.fill("#step", "2")
        assert page.locator("#count").inner_text() == "1 to 1 of 1"


def test_the_address_holds_the_episode_and_the_filters(run, report):
    with report(run) as page:
        page.select_option("#tool", "tally")
        page.locator("#search").press_sequentially("is 2")
        open_episode(page, "train-1-0-1")
        link = page.url

        page.click("#clear")
        open_episode(page, "train-2-0-2")
        page.go_back()
        expect_episode(page, "train-1-0-1")
        page.go_back()
        assert page.url == link

        other_tab = page.context.new_page()
        other_tab.goto(link)
        page.reload()
        for tab in (page, other_tab):
            expect_episode(tab, "train-1-0-1")
            expect(tab.locator("#search")).to_have_value("is 2")
            expect_rows(tab, "train-1-0-0", "train-1-0-1", "train-2-0-0", "train-2-0-1")

        page.goto("about:blank")
        page.go_back()
        expect(page.locator("#count")).to_have_text("1 to 4 of 4")


def with_an_error(lines):
    """The second episode calls tally_up, whose name contains that of another tool, and gets an error."""
    lines[1] |= json.loads(json.dumps(lines[1]).replace('"name": "tally"', '"name": "tally_up"'))
    result = {"role": "tool", "content": '{"error": "no shelf 12 in \'Lyon\'"}'}
    lines[1]["messages"].insert(-1, result)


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
        assert page.locator("#by-tool a", has_text="2 of 5").get_attribute("title") == "tally"
        page.locator("#by-tool a", has_text="2 of 5").click()
        expect_rows(page, "train-2-0-1", "eval-2-0-1")
        page.locator("#by-stop a", has_text="length").click()
        expect_rows(page, "train-1-0-3", "train-2-0-3", "eval-2-0-3")
        page.locator("#by-task a", has_text="sum (train)").click()
        expect_rows(page, "train-1-0-1", "train-1-0-2", "train-1-0-3")
        assert page.locator("img").count() == 0
        page.click("#clear")
        assert page.locator("#by-task a", has_text="3 of 4").count() == 3  # one id is in both phases


def test_all_terms_are_shown_and_so_is_clipping(run, report):
    edit_episodes(run, 1, lambda lines: lines[1].update(reward=-3.0, rewards={"calls": -3.5, "answer": 0.0}))
    with report(run) as page:
        open_episode(page, "train-1-0-1")
        terms = page.locator(".end.chosen .terms").inner_text()
        assert terms == "calls -3.50, answer 0.00; their sum, -3.50, is clipped to -3.00"
        assert page.locator(".terms", has_text="clipped").count() == 1


def test_a_killed_run_of_one_step_that_never_succeeds(run, report):
    evaluations = [{"phase": "eval", "step": step, "accuracy": 0.0, "reward": 0.0, "rows": 4} for step in (0, 1)]
    write_rows(run / "metrics.jsonl", [evaluations[0], read_lines(run / "metrics.jsonl")[0], evaluations[1]])

    with report(run) as page:
        assert page.locator("#summary").inner_text().startswith("1 step ·")
        assert page.locator("#status").inner_text().startswith("unfinished")
        figure = page.locator("figure", has_text="Held-out accuracy")
        assert "accuracy 0" in figure.locator(".key").inner_text()
        corners = figure.locator("> svg polyline").get_attribute("points").split()
        assert len(corners) == 2
        assert len({corner.split(",")[1] for corner in corners}) == 1


def with_eight_rollouts(lines):
    """Four more, each of which parts from the others at its last token but one."""
    for number in range(4):
        line = lines[3] | {"id": f"train-1-0-{4 + number}", "base": lines[3]["base"] + 1 + number}
        lines.append(line | {"ids": [*line["ids"][:-2], 20 + number, line["ids"][-1]]})


@pytest.mark.parametrize("width", [390, 640, 1280])
def test_an_episode_opens_in_view_and_nothing_overflows(run, report, width):
    edit_episodes(run, 1, with_eight_rollouts)
    with report(run, viewport={"width": width, "height": 700}) as page:
        open_episode(page, "train-1-0-7")

        expect(page.locator(".end.chosen")).to_be_in_viewport(ratio=0.95)
        assert page.locator(".end").count() == 8
        for selector in ("html", "#tree"):
            assert page.locator(selector).evaluate("e => e.scrollWidth <= e.clientWidth")


def test_the_keyboard_reads_charts_and_keeps_the_focus(run, report):
    with report(run) as page:
        page.keyboard.press("Tab")
        page.keyboard.press("Tab")
        terms = page.locator("figure", has_text="Reward terms")
        expect(terms.locator("> svg")).to_be_focused()
        assert "🦊 2" in terms.locator(".key").inner_text()
        page.keyboard.press("ArrowLeft")
        assert "🦊 1" in terms.locator(".key").inner_text()
        assert terms.locator("> svg").get_attribute("aria-valuetext").startswith("step 1: answer")

        page.locator("#rows tr").first.focus()
        page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        expect_episode(page, "train-1-0-1")
        expect(page.locator("#rows tr").nth(1)).to_be_focused()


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


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(run, report, scheme):
    with report(run, color_scheme=scheme) as page:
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
        for step in (1300, 1299, 1298, 1250):
            page.fill("#step", str(step))
            open_episode(page, f"train-{step}-1-1")
            assert page.locator(".sampled").count() > 0


def test_the_report_on_100_000_episodes_stays_small_and_says_what_it_leaves_out(cli, run, browser, tmp_path):
    enlarge(run, steps=500, groups=50)
    file = tmp_path / "report.html"
    status, _, _ = cli("replay", run, "--html", file)
    assert status == 0
    assert file.stat().st_size < 15e6

    with open_page(browser, file.as_uri()) as page:
        assert page.locator("#count").inner_text() == "1 to 25 of 100,000"
        assert page.locator("*").count() < 3000

        note = page.locator("#left-out").inner_text()
        included = int(re.search(r"included for ([\d,]+)", note)[1].replace(",", ""))
        assert 500 < included <= MAX_DETAILED_EPISODES + 4

        page.fill("#search", "train-250-49-")
        open_episode(page, "train-250-49-0")
        assert "agentrl replay RUN --episode train-250-49" in page.locator("#tree").inner_text()
        assert "It is 5." in page.locator("#tree").inner_text()

    shutil.rmtree(run)


def test_watch_follows_a_run_and_lists_all_of_a_step_of_a_large_one(run, browser, monkeypatch):
    monkeypatch.setattr("agentrl.report.index.MAX_ROWS", 10)
    with filelock.FileLock(run / ".lock"), watching(run) as url, open_page(browser, url) as page:
        expect(page.locator("#status")).to_contain_text("still running")
        open_episode(page, "train-1-0-1")

        enlarge(run, steps=6, groups=2)
        expect(page.locator("#summary")).to_have_text("6 steps · 48 episodes")
        expect(page.locator("#count")).to_have_text("1 to 10 of 10")
        expect_episode(page, "train-1-0-1")
        expect(page.locator("#rows tr", has_text="train-1-0-1")).to_be_focused()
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
