"""An episode in the report, in a real Chromium: as a conversation, beside another, and in its group's tree."""

import contextlib
import dataclasses
import json
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from agentrl import StopReason
from agentrl.episode import reply_places
from agentrl.runs.episodes import encode
from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.records import episode_file
from agentrl.system.files.atomic import write_lines
from tests.helpers.browser import open_page, watching
from tests.helpers.generated_runs import write_generated_run
from tests.helpers.replays import HOSTILE_AS_SHOWN
from tests.helpers.run_page import edit_episodes, expect_episode, from_file, is_rounded, open_episode, open_tree

# Opens each episode, unfolds it, and gives what can be seen of it.
READ_EPISODES = """async (ids) => {
  const all = (root, selector) => [...root.querySelectorAll(selector)].filter((each) => each.checkVisibility());
  const texts = (root, selector) => all(root, selector).map((each) => each.textContent);
  const seen = {};
  for (const id of ids) {
    await address.go({ episode: id }, true);
    const view = byId("episode");
    view.querySelector(".unfold-all")?.click();
    if (all(view, ".middle").length < view.querySelectorAll(".middle").length) throw Error("it stays folded");
    seen[id] = {
      messages: all(view, ".message").map((message) => ({
        role: message.dataset.role,
        content: texts(message, ".content").join(),
        reasoning: texts(message, ".reasoning").join(),
        written: texts(message, ".written").join(),
        calls: all(message, ".call").map((call) => texts(call, "b, dt, dd, p")),
        earned: texts(message, ".earned").map((tag) => tag.split(" ")),
      })),
      branches: texts(view, ".branch"),
      terms: all(view, ".term").map((term) => texts(term, ":scope > :is(b, .value)")),
      reasons: texts(view, ".reason"),
      hints: texts(view, ".hint"),
      state: texts(view, ".state"),
      head: texts(view, ".head").join(),
    };
  }
  return seen;
}"""


def call_as_shown(call):
    shown = [call.name or "A call that could not be read"]
    for name, value in call.arguments.items():
        is_block = isinstance(value, str) and "\n" in value
        shown += [name, printable(value if is_block else json.dumps(value, ensure_ascii=False))]
    return [*shown, call.error] if call.error else shown


def assert_values(shown, values):
    assert [name for name, _ in shown] == list(values)
    assert all(is_rounded(text, values[name]) for name, text in shown)


def assert_whole(shown, episode):
    messages = iter(shown["messages"])
    for branch in episode.branches:
        turns = dict(zip(reply_places(branch), zip(branch.replies, branch.turn_rewards, strict=True), strict=True))
        for place, stored in enumerate(branch.messages):
            message = next(messages)
            assert (message["role"], message["content"]) == (stored["role"], printable(stored["content"]))
            assert message["reasoning"] == printable(stored.get("reasoning_content", ""))
            if place in turns:
                reply, rewards = turns[place]
                assert message["calls"] == [call_as_shown(call) for call in reply.calls]
                assert message["written"] == (printable(reply.text) if any(call.error for call in reply.calls) else "")
                assert_values(message["earned"], rewards)
    assert next(messages, None) is None

    count = len(episode.branches)
    headings = [f"Branch {n} of {count}stop: {branch.stop}" for n, branch in enumerate(episode.branches, 1)]
    assert [heading.partition(" (")[0] for heading in shown["branches"]] == (headings if count > 1 else [])
    assert_values(shown["terms"], {**episode.rewards, "reward": episode.reward})
    assert shown["reasons"] == [printable(reason) for reason in episode.reasons.values()]
    assert shown["hints"] == ([episode.hint] if episode.hint else [])
    assert [json.loads(state) for state in shown["state"]] == ([episode.state] if episode.state else [])
    assert f" {len(episode.all_turns)} turn" in shown["head"]
    assert f" {sum(len(turn.output_ids) for turn in episode.all_turns):,} sampled token" in shown["head"]


@pytest.mark.parametrize(("report", "seed"), [("file", 0), ("watch", 1)], indirect=["report"])
def test_every_message_and_reward_of_every_episode_is_the_stored_one(report, seed, tmp_path):
    episodes = write_generated_run(tmp_path / "run", seed, size=8)
    assert {episode.stop for episode in episodes.values()} == {StopReason.DONE, StopReason.LENGTH, StopReason.TURNS}
    assert any(episode.hint for episode in episodes.values())
    assert any(len(episode.branches) == 3 for episode in episodes.values())

    with report(tmp_path / "run") as page:
        for episode_id, shown in page.evaluate(READ_EPISODES, list(episodes)).items():
            assert_whole(shown, episodes[episode_id])
        assert page.locator("img").count() == 0


@from_file
def test_a_hundred_turns_fold_their_long_outputs_and_lead_to_each_turn(report, tmp_path):
    episodes = write_generated_run(tmp_path / "run", steps=1, groups=1, size=1, turns=200, held_out=0, envs=["shop"])
    [episode] = episodes.values()
    with report(tmp_path / "run", viewport={"width": 390, "height": 700}) as page:
        open_episode(page, "train-1-0-0")
        assert page.locator(".text").evaluate_all("all => Math.max(...all.map((e) => e.innerText.length))") <= 1600
        assert page.locator("html").evaluate("e => e.scrollWidth <= e.clientWidth")

        errors = [message for message in episode.messages if message["content"].startswith(('{"error', "Error:"))]
        assert page.locator("nav .turn.error").count() == len(errors) + (episode.stop is StopReason.LENGTH)
        page.locator("nav").get_by_role("button", name="100", exact=True).click()
        expect(page.locator('[data-turn="100"] > header')).to_be_in_viewport()
        expect(page.locator("#name")).to_be_in_viewport()

        page.evaluate("new Promise((resolve) => setTimeout(resolve, 2 * SCROLL_REST_MILLISECONDS))")
        page.reload()
        expect(page.locator('[data-turn="100"] > header')).to_be_in_viewport()


@from_file
def test_terms_stand_beside_what_earned_them_and_clipping_is_shown(run, report):
    edit_episodes(run, 1, lambda lines: lines[1].update(reward=-3.0, rewards={"calls": -3.5, "answer": 0.0}))
    with report(run) as page:
        open_episode(page, "train-1-0-1")
        assert [" ".join(text.split()) for text in page.locator(".term").all_inner_texts()] == [
            "calls -3.50 expected tally(n: 2) tally(n: 3) made tally(n: 2)",
            "answer 0.00 expected 5 answer It is 2.",
            "reward -3.00 The terms' sum, -3.50, is clipped.",
        ]


@from_file
def test_progress_stands_beside_the_answer_and_the_calls_and_free_tools_are_named(run, report):
    def with_free_tools(lines):
        lines[1].update(reward=0.0, rewards={"success": 0.0, "progress": 0.0})
        lines[0]["task"]["free_tools"] = ["tally", "unused"]  # a group's task is stored once

    edit_episodes(run, 1, with_free_tools)
    with report(run) as page:
        open_episode(page, "train-1-0-1")
        assert " ".join(page.inner_text(".score").split()).startswith(
            "success 0.00 progress 0.00 expected 5 answer It is 2. expected tally(n: 2) tally(n: 3) made tally(n: 2) "
            "free Success and progress ignore calls of tally. reward 0.00"
        )
        assert page.locator(".score > .labelled").count() == 0


@from_file
def test_a_rollout_that_had_help_is_marked_wherever_its_group_is_shown(run, report):
    def with_help(lines):
        lines[0]["hint"] = "Tally twice."
        lines[2]["searched"] = True

    edit_episodes(run, 2, with_help)
    aids = ["hinted", "", "searched", ""]
    with report(run) as page:
        assert "step 2 that had no hint or search:\n2 of 2 failed" in page.inner_text("#warnings")
        open_episode(page, "train-2-0-1")
        assert [" ".join(text.split()[2:]) for text in page.locator("#rollouts button").all_inner_texts()] == aids
        open_tree(page)
        ends = sorted(page.locator(".end > :first-child").all_inner_texts())
        assert ["".join(end.split(" · ")[2:]) for end in ends] == aids


def test_a_task_is_read_before_and_after_training(report, tmp_path):
    episodes = write_generated_run(tmp_path / "run", held_out=12, envs=["sums"])
    pairs = [(f"eval-0-{task}-0", f"eval-2-{task}-0") for task in range(12)]
    learned = [pair for pair in pairs if [episodes[each].rewards["answer"] for each in pair] == [0, 2.5]]

    with report(tmp_path / "run") as page:
        expect(page.locator("#changes [aria-pressed=true]")).to_have_text(f"{len(learned)} now solved")
        page.locator("#task-rows tr").first.click()
        for pair in learned[:3]:
            expect_episode(page, " and ".join(pair))
            expect(page.locator(".outcome")).to_have_text(["failed", "succeeded"])
            shared = page.locator(".shared .content").all_text_contents()
            assert shared == [message["content"] for message in episodes[pair[0]].task.messages]
            for column, episode_id in zip(page.locator(".column").all(), pair, strict=True):
                contents = [printable(message["content"]) for message in episodes[episode_id].messages]
                assert shared + column.locator(".message .content").all_text_contents() == list(filter(None, contents))
            page.click("#later")

        page.click("#leave")
        expect(page.locator("#task-rows tr").first).to_be_focused()


@from_file
def test_two_rollouts_share_their_start_and_their_first_difference_is_marked(run, report):
    with report(run) as page:
        open_episode(page, "train-1-0-0")
        page.select_option("#beside", "train-1-0-1")
        expect_episode(page, "train-1-0-0 and train-1-0-1")
        assert page.locator(".shared .call").count() == 1
        assert page.locator("mark").all_text_contents() == ["tally", "It is 2."]

        page.select_option("#beside", "")
        page.locator("#rollouts button").nth(2).click()
        expect_episode(page, "train-1-0-2")
        page.click("#leave")
        expect(page.locator("#rows tr").first).to_be_focused()


def test_the_tree_shows_each_sampled_token_once_and_leads_to_a_rollout(run, report):
    with report(run) as page:
        open_episode(page, "train-2-0-1")
        open_tree(page)
        assert page.locator(".end.chosen").inner_text().startswith("rollout 1 · done")
        assert len({round(end.bounding_box()["x"]) for end in page.locator(".end").all()}) == 4  # side by side

        tokens = page.locator(".sampled")
        sampled = "".join(tokens.all_text_contents())
        assert sampled.count('{"n": 2}') == 1
        assert sampled.count("🦊") == 2
        assert "tool_response" not in sampled
        assert tokens.first.get_attribute("title").startswith("log-prob -1,")
        assert tokens.first.evaluate("e => getComputedStyle(e).backgroundColor") != "rgba(0, 0, 0, 0)"
        assert HOSTILE_AS_SHOWN in sampled
        assert page.locator("img").count() == 0

        page.get_by_role("link", name="rollout 3").click()
        expect_episode(page, "train-2-0-3")


# Whether the branches of each node stand in one row or in one column.
NONE_WRAPS = """all => all.every(({ children }) => {
  const boxes = [...children].map((child) => child.getBoundingClientRect());
  return ["top", "left"].some((edge) => boxes.every((box) => Math.abs(box[edge] - boxes[0][edge]) < 1));
})"""


@from_file
def test_no_branch_of_a_large_group_hangs_under_another_and_nothing_overflows(report, tmp_path):
    episodes = write_generated_run(tmp_path / "run", steps=1, groups=1, size=16, held_out=2, envs=["coder"])
    episode_id = next(each for each, episode in episodes.items() if "train" in each and len(episode.branches) == 3)
    with report(tmp_path / "run") as page:
        open_episode(page, episode_id)
        open_tree(page)
        ends = sorted(text.split("\n")[0].partition(" · ")[2] for text in page.locator(".end.chosen").all_inner_texts())
        assert ends == [f"branch {n} of 3 · {each.stop}" for n, each in enumerate(episodes[episode_id].branches, 1)]

        for width in (390, 640, 1280):
            page.set_viewport_size({"width": width, "height": 700})
            for place in (f"episode={episode_id}&view=tree", "episode=eval-0-0-0&beside=eval-1-0-0", ""):
                page.evaluate("place => (history.pushState(null, '', `#${place}`), address.onchange())", place)
                assert page.locator("#tree .branches").evaluate_all(NONE_WRAPS)
                assert page.locator("html").evaluate("e => e.scrollWidth <= e.clientWidth")


def test_a_file_holds_an_episode_whole_or_says_that_it_does_not(cli, browser, tmp_path, monkeypatch):
    monkeypatch.setattr("agentrl.report.packs.MAX_PACKED_MESSAGES", 400)
    monkeypatch.setattr("agentrl.report.trees.MAX_DETAILED_EPISODES", 24)
    episodes = write_generated_run(tmp_path / "run", steps=8, held_out=20)
    assert cli("replay", tmp_path / "run", "--html", tmp_path / "report.html")[0] == 0

    with open_page(browser, (tmp_path / "report.html").as_uri()) as page:
        firsts = [each for each in episodes if each.endswith("-0-0")]
        whole = []
        for episode_id, shown in page.evaluate(READ_EPISODES, firsts).items():
            if shown["messages"]:
                assert_whole(shown, episodes[episode_id])
                whole.append(episode_id)
        assert {"eval-0-0-0", "train-8-0-0", "eval-8-0-0"} < set(whole) < set(firsts)

        left_out = min(set(firsts) - set(whole))
        page.evaluate("episode => address.go({ episode })", left_out)
        expect(page.locator("#episode")).to_contain_text(f"This file leaves out the messages of {left_out}")
        expect(page.locator("#episode")).to_contain_text(f"agentrl replay RUN --episode {left_out}")
        for group in range(3):  # the final evaluation has not used up their share
            page.evaluate("episode => address.go({ episode, view: 'tree' })", f"train-8-{group}-0")
            expect(page.locator(".end.chosen").first).to_be_visible()

        page.evaluate("address.go({ episode: '', view: '' })")
        count = sum(f"{each.rsplit('-', 2)[0]}-0-0" in whole for each in episodes)
        expect(page.locator("#left-out")).to_contain_text(f"whole conversations of {count},")
        page.check("#whole")
        expect(page.locator("#row-pages")).to_contain_text(f"of {count}")


def test_an_open_episode_follows_its_step_through_a_roll_back(browser, tmp_path):
    run = tmp_path / "run"
    episode = write_generated_run(run, held_out=0, envs=["shop"])["train-2-0-0"]
    metrics = (run / "metrics.jsonl").read_text().splitlines(keepends=True)

    with watching(run) as url, open_page(browser, url) as page:
        open_episode(page, "train-2-0-0")
        page.locator(".score summary").click()
        (run / "metrics.jsonl").write_text("".join([*metrics, metrics[1].replace('"step": 2', '"step": 3')]))
        expect(page.locator("#summary")).to_contain_text("3 steps")
        expect(page.locator(".state")).to_be_visible()  # news that leaves the episode alone leaves its view alone

        episode_file(run, "train", 2).unlink()
        (run / "metrics.jsonl").write_text(metrics[0])
        expect(page.locator("#episode")).to_have_text("The run has no episode train-2-0-0 now.")

        again = dataclasses.replace(episode, messages=({"role": "user", "content": "Again."}, *episode.messages[2:]))
        write_lines(episode_file(run, "train", 2), encode([[again]], None, "train-2"))
        (run / "metrics.jsonl").write_text("".join(metrics))
        expect(page.locator(".message .content").first).to_have_text("Again.")
        expect(page.locator(".notice")).to_contain_text("The step was done again")


def test_an_episode_that_is_opened_while_the_server_is_away_comes_when_it_is_back(run, browser):
    shutil.copytree(run, run.with_name("other"))
    with contextlib.ExitStack() as first_server, contextlib.ExitStack() as tab:
        url = first_server.enter_context(watching(run, run.with_name("other")))
        page = tab.enter_context(open_page(browser, f"{url}runs/run", requests_may_fail=True))
        page.locator("#overview").wait_for()
        first_server.close()

        page.locator("#rows tr").first.click()
        expect(page.locator("#episode")).to_contain_text("as soon as agentrl watch answers")
        with watching(run, run.with_name("other"), port=urlsplit(url).port):
            expect_episode(page, "train-1-0-0")
            page.get_by_role("link", name="All runs").click()
            expect(page.locator("#name")).to_have_text("Comparison")
