"""Agents in processes of their own: their results, their faults, and what they leave behind."""

import itertools
import shlex
import sys

import pytest

from agentrl import StopReason, Task
from agentrl.config.settings import AgentSettings
from agentrl.errors import InputError, RunError
from tests.helpers.agents import PLAIN_CLIENT, play_agent
from tests.helpers.episodes import ask
from tests.helpers.processes import alive, wait_until

FAULTY = """
say(llm, task.messages)
if task.id != "sound":
    child = subprocess.Popen(["sleep", "600"])
    open(task.extra["pid_file"], "a").write(f"{child.pid}\\n")
if task.id == "raises":
    raise KeyError("broken")
if task.id == "exits":
    sys.exit(3)
while task.id == "hangs":
    time.sleep(0.01)
print("a word from the agent")
return {"reward": 0.5, "answer": 42, "success": True, "note": "kept"}
"""

AS_COMMAND = """
import types
row = json.loads(sys.stdin.readline())
task = types.SimpleNamespace(id=row["id"], messages=row["messages"], extra=row)
llm = types.SimpleNamespace(base_url=os.environ["OPENAI_BASE_URL"], api_key=os.environ["OPENAI_API_KEY"])
assert (os.environ["ANTHROPIC_BASE_URL"] + "/v1", os.environ["ANTHROPIC_API_KEY"]) == (llm.base_url, llm.api_key)
print(json.dumps(run(task, llm)))
"""


def as_command(folder, body):
    function = "def run(task, llm):" + body.replace("\n", "\n    ")
    (folder / "agent.py").write_text(PLAIN_CLIENT + function + AS_COMMAND)
    return AgentSettings(command=shlex.join([sys.executable, str(folder / "agent.py")]))


@pytest.mark.parametrize("is_command", [False, True], ids=["function", "command"])
@pytest.mark.parametrize(
    ("fault", "reason"), [("raises", "KeyError: 'broken'"), ("exits", "3"), ("hangs", "did not call the model or")]
)
def test_a_fault_costs_one_episode_and_leaves_no_process(tmp_path, caplog, is_command, fault, reason):
    pid_file = tmp_path / "pids"
    tasks = [Task(name, ask().messages, extra={"pid_file": str(pid_file)}) for name in ("sound", fault)]
    agent = as_command(tmp_path, FAULTY) if is_command else FAULTY

    [[episode], []] = play_agent(tmp_path, agent, itertools.repeat("Hi."), tasks, timeout=3 if fault == "hangs" else 60)

    assert (episode.rewards["agent"], episode.answer, episode.success) == (0.5, "42", True)
    assert episode.state == {"note": "kept"}
    [warning] = [message for message in caplog.messages if message.startswith("Dropped 1 of 2")]
    assert reason in warning
    assert is_command or f"{tmp_path}/agent.py:" in warning
    assert "a word from the agent" in (tmp_path / "agent.log").read_text()
    wait_until(lambda: not any(alive(int(pid)) for pid in pid_file.read_text().split()), 10)


def test_a_host_that_dies_is_replaced(tmp_path):
    body = f"""
    say(llm, task.messages)
    if not os.path.exists("{tmp_path}/died"):
        open("{tmp_path}/died", "w")
        os._exit(0)
    return 1
    """
    [[episode]] = play_agent(tmp_path, body, ["lost", "kept"])
    assert episode.answer == "kept"


@pytest.mark.parametrize(
    ("limits", "stop"),
    [({"turns": 2}, StopReason.TURNS), ({"turns": 99, "max_tokens": 120}, StopReason.CONTEXT)],
)
def test_running_out_is_the_models_doing_and_is_scored(tmp_path, caplog, limits, stop):
    body = """
    messages = list(task.messages)
    while True:
        messages += [say(llm, messages), user("More.")]
    """
    [[episode]] = play_agent(tmp_path, body, itertools.repeat("Hi."), **limits)
    assert (episode.stop, episode.rewards["unfinished"], len(episode.branches)) == (stop, -0.5, 1)
    assert "The model ran into a limit" in caplog.text


def test_a_failure_of_the_engine_is_never_scored_even_if_the_agent_hides_it(tmp_path):
    body = """
    say(llm, task.messages)
    try:
        say(llm, [user("Again.")])
    except OSError:
        return 0
    """
    with pytest.raises(RunError, match="1 of 1 episodes failed: the engine broke"):
        play_agent(tmp_path, body, ["Hi.", RunError("the engine broke")])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1", "Does it use the URL and the key"),
        ("say(llm, task.messages); return 'forty-two'", "must be a finite number"),
        ("say(llm, task.messages); return {'rewrd': 1}", "Did you mean reward"),
        ("say(llm, task.messages); return object()", "returned a object"),
        ("import dataclasses; say(dataclasses.replace(llm, api_key='other'), task.messages)", "401"),
    ],
)
def test_a_slip_is_named(tmp_path, body, message):
    with pytest.raises(RunError, match=message):
        play_agent(tmp_path, body, itertools.repeat("Hi."))


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (AgentSettings(run="missing.py:run"), "there is no file missing.py"),
        (AgentSettings(run="json:dumps"), "must take two arguments"),
        (AgentSettings(run="json:dumps", python="no-python"), "there is no program no-python"),
        (AgentSettings(command="no-program --flag"), "there is no program no-program"),
    ],
)
def test_an_agent_that_cannot_start_is_bad_input(tmp_path, agent, message):
    with pytest.raises(InputError, match=message):
        play_agent(tmp_path, agent, [])


def test_256_agents_at_once_lose_no_episode(tmp_path):
    body = """
    import threading
    globals().setdefault("everyone", threading.Barrier(256, timeout=60))
    first = say(llm, task.messages)
    everyone.wait()
    say(llm, [*task.messages, first, user(llm.api_key)])
    return {"answer": llm.api_key}
    """
    [group] = play_agent(tmp_path, body, itertools.repeat("Hi."), group_size=256)

    assert len({episode.answer for episode in group}) == 256
    assert all(len(episode.turns) == 2 and episode.messages[2]["content"] == episode.answer for episode in group)
