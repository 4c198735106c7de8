"""agentrl eval --api.url, and the export of its episodes."""

import json

import pytest

from tests.helpers.agents import write_agent
from tests.helpers.chat_api import KEY, chat_api, completion, refusal, tool_call
from tests.helpers.files import contents, read_lines, write_rows


@pytest.fixture
def data(tmp_path):
    rows = []
    for n in (2, 3, 4):
        calls = [{"name": "calculate_math", "arguments": {"expression": f"{n} * 111"}}]
        rows.append({"id": n, "prompt": f"{n} * 111", "calls": calls, "answers": [n * 111]})
    return write_rows(tmp_path / "tasks.jsonl", rows)


def calculating(body):
    """Right, except on the task that begins with 4."""
    question, *later = body["messages"]
    if not later:
        made = tool_call("calculate_math", json.dumps({"expression": question["content"]}))
        return completion(tool_calls=[made], reasoning_content="Multiply.")
    assert later[0]["reasoning_content"] == "Multiply."
    return "I give up." if question["content"].startswith("4") else f"It is {later[1]['content'][-4:-1]}."


def evaluate(cli, data, api, *flags):
    return cli("eval", "--data", data, "--model=big", f"--api.url={api.url}", "--json", *flags)


def test_an_api_model_is_scored_and_its_successes_teach_a_local_one(cli, data, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", KEY)
    with chat_api(calculating) as api:
        status, out, err = evaluate(cli, data, api, "--api.key_env=API_KEY", "--out", tmp_path / "big")

    assert status == 0, err
    report = json.loads(out)
    assert (report["accuracy"], report["call_accuracy"]) == (pytest.approx(2 / 3), 1)
    assert {(body["model"], body["temperature"]) for body in api.bodies} == {("big", 0)}
    assert set(api.authorizations) == {f"Bearer {KEY}"}
    assert KEY not in out + err + str(contents(tmp_path / "big"))

    demonstrations = tmp_path / "demonstrations.jsonl"
    assert cli("export", tmp_path / "big", "--sft", demonstrations)[0] == 0
    rows = read_lines(demonstrations)
    assert [row["messages"][-1]["content"] for row in rows] == ["It is 222.", "It is 333."]
    assert [message["role"] for message in rows[0]["messages"]] == ["user", "assistant", "tool", "assistant"]
    flags = ["--model", tiny(), "--data", demonstrations, "--eval.every=0", "--steps=1", "--batch=2"]
    status, _, err = cli("train", "--config=sft", *flags, "--out", tmp_path / "run")
    assert status == 0, err
    assert cli("export", tmp_path / "big", "--model", tmp_path / "model")[0] == 2


def test_limits_are_the_models_doing_and_an_apis_failure_is_not(cli, data, tmp_path):
    def answer(body):
        question, *later = body["messages"]
        if question["content"].startswith("2"):
            return completion("Well", "length")
        if question["content"].startswith("3"):
            return refusal(400, "maximum context length is 9") if later else calculating(body)
        return refusal(500, "down")

    with chat_api(answer) as api:
        status, out, err = evaluate(cli, data, api, "--api.retries=0", "--out", tmp_path / "big")

    assert status == 0, err
    assert json.loads(out)["dropped_tasks"] == ["4"]
    assert [line["stop"] for line in read_lines(tmp_path / "big/results.jsonl")] == ["length", "context"]
    assert "raise --rollout.max_new_tokens" in err


def test_a_refused_key_ends_the_evaluation(cli, data):
    with chat_api(lambda body: refusal(401, "who?")) as api:
        status, _, err = evaluate(cli, data, api)
    assert status == 1
    assert "--api.key_env" in err


AGENT = """
tools = [{"type": "function", "function": {"name": "calculate_math", "parameters": {"type": "object"}}}]
first = say(llm, task.messages, tools=tools, tool_choice="required", stop=["END"])
first.pop("reasoning_content", None)
[made] = first["tool_calls"]
result = {"role": "tool", "tool_call_id": made["id"], "content": f"[{task.answers[0]}]"}
answer = say(llm, [*task.messages, first, result], tools=tools)["content"]
return {"success": task.answers[0] in answer}
"""


def test_an_api_model_plays_inside_an_agent(cli, data, tmp_path):
    with chat_api(calculating) as api:
        agent = f"--agent.run={write_agent(tmp_path, AGENT)}"
        status, out, err = evaluate(cli, data, api, agent, "--out", tmp_path / "big")

    assert status == 0, err
    assert json.loads(out)["accuracy"] == pytest.approx(2 / 3)
    assert (api.bodies[0]["tool_choice"], api.bodies[0]["stop"]) == ("required", ["END"])
    assert cli("export", tmp_path / "big", "--sft", tmp_path / "sft.jsonl")[0] == 0
    assert [len(row["messages"]) for row in read_lines(tmp_path / "sft.jsonl")] == [4, 4]


def test_an_api_model_cannot_be_trained(cli, tmp_path):
    status, _, err = cli("train", "--api.url=http://127.0.0.1:1", "--model=big", "--out", tmp_path / "run")
    assert status == 2
    assert "agentrl eval" in err


def test_there_is_no_temporary_folder_that_a_kill_could_leave(cli, data, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    found = []

    with chat_api(lambda body: found.append(list(scratch.iterdir())) or "Hi.") as api:
        assert evaluate(cli, data, api)[0] == 0
    assert found == [[]] * 3
