"""Episodes, written to a file and read back."""

from agentrl import Call, Task
from agentrl.model.tree.trie import Tree
from agentrl.runs.episodes import encode, read_episodes
from agentrl.system.files.atomic import write_lines
from tests.helpers.episodes import ask, call, make_runner, play
from tests.helpers.files import read_lines


def test_episodes_come_back_whole_and_share_their_prefixes_on_disk(builtin_tools, tmp_path):
    runner = make_runner(builtin_tools)
    task = ask("Łódź 🦊", calls=(Call("get_current_time", {}),), answers=("14:30",), extra={"kind": "time"})
    scripts = [
        [call("get_current_time"), "14:30"],
        [call("get_current_time"), "noon"],
        ["<think>hm</think><tool_call>", "?"],
    ]
    time_group = [play(runner, replies, task) for replies in scripts]
    chat_group = [play(runner, ["Hello."], ask(tools=()))]
    advantages = [[[1.0, 1.0], [0.0, 0.0], [-1.0, -1.0]], [[0.0]]]
    path = tmp_path / "episodes.jsonl"

    write_lines(path, encode([time_group, chat_group], advantages, "train-1"))

    assert list(read_episodes(path)) == time_group + chat_group
    assert "Łódź 🦊" in path.read_text()

    first, second, *_ = read_lines(path)
    assert first["version"] == 5
    assert first["id"] == "train-1-0-0"
    assert first["advantage"] == 1.0
    assert first["mask"][: second["shared"]] + second["mask"] == time_group[1].mask
    assert len(second["ids"]) < 10
    assert second["task"] is None
    assert [message["content"] for message in second["messages"]] == ["noon"]


def test_a_long_prompt_and_a_long_reply_are_stored_once_wherever_they_recur(tmp_path):
    runner = make_runner()
    system = {"role": "system", "content": "policy " * 99}
    groups = []
    for name in ("a", "b"):
        task = Task(name, (system, {"role": "user", "content": name}))
        groups.append([play(runner, [reply], task) for reply in ("§" * 99, "no", "§" * 99 + "!")])
    episodes = groups[0] + groups[1]
    path = tmp_path / "episodes.jsonl"

    write_lines(path, encode(groups, None, "eval-0"))

    assert list(read_episodes(path)) == episodes
    assert path.read_text().count(system["content"]) == 1
    stored_tokens = sum(len(line["ids"]) for line in read_lines(path))
    distinct_prefixes = len(Tree.of([episode.ids for episode in episodes]))
    assert stored_tokens <= distinct_prefixes
