"""The layouts that no library writes on this machine, and what a row keeps. See also the integration test."""

import csv
import json
import random

import pytest

from agentrl.data.tasks import read_tasks
from agentrl.errors import InputError
from tests.helpers.files import shared, write_rows
from tests.helpers.logs import TOOLS, calls, outline, read_log, record, records, says, shopping, user

KEY = "sk-proj-4f9a7c1e22b84d0f77"


def test_the_rows_that_data_prints_are_the_tasks_that_training_reads(cli, tmp_path):
    log = write_rows(tmp_path / "log.jsonl", [*records(shopping(), score=1), *records(shopping("nuts"), score=0)])
    status, out, err = cli("data", log)
    assert status == 0
    assert "1 row from a log in the layout request and response" in err
    assert "conversations of a run that failed: 1" in err
    assert "warning" not in err
    assert "Unused" not in err
    (rows := tmp_path / "rows.jsonl").write_text(out)
    assert read_tasks(rows) == read_tasks(log)
    assert len(cli("data", log, "--logs.score", "none")[1].splitlines()) == 2
    assert len(cli("data", log, "--every-turn")[1].splitlines()) == 4


def test_no_key_or_header_is_kept(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "x7Gq2-Lp90-zzTT-1234")
    said = f"My key is\n{KEY}, Bearer abc123def456ghi789 or x7Gq2-Lp90-zzTT-1234, for task-0123456789abcdefgh."
    mcp = {"type": "mcp", "server_url": "https://shop.example", "headers": {"X-Key": "hidden"}}
    lines = records([user(said) | {"name": "hidden"}, *shopping()[1:]], tools=[*TOOLS, mcp], api_key="hidden")
    for line in lines:
        line["request"] |= {"extra_headers": {"Authorization": "hidden"}, "metadata": {"email": "hidden"}}
    _, out, err = cli("data", write_rows(tmp_path / "log.jsonl", lines))
    assert "hidden" not in out + err
    kept = "My key is\n$KEY, Bearer $KEY or $SHOP_TOKEN, for task-0123456789abcdefgh."
    assert json.loads(out)["messages"][1]["content"] == kept


@pytest.mark.parametrize("header", ["Authorization: Basic %s", '{"authorization": "Basic %s"}'])
def test_basic_credentials_in_a_result_are_not_kept(header):
    result = f"Basic Plan2024. {header}"
    [task] = read_log(records([user("Why 401?"), *calls(("stock", "figs", result % "YW5hOmZpZ3M=")), says("Expired.")]))
    assert outline(task)[2] == result % "$KEY"


@pytest.mark.parametrize("prefix", ["gsk_", "sk_live_"])
def test_other_providers_keys_are_not_kept(prefix):
    [task] = read_log([record([user(f"Use {prefix}4f9a7c1e22b84d0f77.")], says("No."))])
    assert outline(task) == ["Use $KEY.", "No."]


def test_a_folders_rotated_files_are_read(tmp_path):
    for name in ("log.jsonl", "log.jsonl.1", "log.jsonl.2026-01-01", "log.jsonl.bak"):
        write_rows(tmp_path / name, [record([user(name)], says("Yes."))])
    assert sorted(outline(task)[0] for task in read_tasks(tmp_path)) == [
        "log.jsonl",
        "log.jsonl.1",
        "log.jsonl.2026-01-01",
    ]


def test_a_loggers_prefix_is_named(tmp_path):
    (file := tmp_path / "agent.log").write_text(f"2026-01-01 10:00:00,123 INFO {json.dumps(records(shopping())[0])}\n")
    with pytest.raises(InputError, match="text stands before the JSON of its first line"):
        read_tasks(file)


def test_a_request_may_have_its_response_among_its_own_fields():
    lines = [line["request"] | {"response": line["response"]} for line in records(shopping())]
    failure = lines[0] | {"response": None, "error": "Busy."}
    assert read_log([failure, {"event": "started"}, *lines]) == read_log(records(shopping()))


def test_a_reply_that_sft_would_refuse_is_not_reported_as_one(cli, tmp_path):
    _, _, err = cli("data", write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi", "response": {"text": "Hello"}}]))
    assert "recorded replies" not in err
    assert "SFT would refuse it" in err


def test_batch_files_are_joined_by_their_custom_ids(cli, tmp_path):
    good, bad = record([user("Open?")], says("Yes.")), record([user("Closed?")], None)
    (folder := tmp_path / "batches").mkdir()
    claude = {"model": "m", "system": "Be brief.", "messages": [user("When?")]}
    message = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "text", "text": "Now."}],
        "stop_reason": "end_turn",
    }
    requests = [
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": good["request"]},
        {"custom_id": "b", "method": "POST", "url": "/v1/chat/completions", "body": bad["request"]},
        {"custom_id": "c", "params": claude},
        {"custom_id": "d", "params": claude | {"messages": [user("Why?")]}},
    ]
    results = [
        {"custom_id": "d", "result": {"type": "expired"}},
        {"custom_id": "c", "result": {"type": "succeeded", "message": message}},
        {"id": "2", "custom_id": "b", "response": None, "error": {"code": "batch_expired"}},
        {"id": "1", "custom_id": "a", "response": {"status_code": 200, "body": good["response"]}, "error": None},
    ]
    write_rows(folder / "results.jsonl", results)
    status, _, err = cli("data", folder)
    assert (status, "Pass a folder with both files" in err) == (2, True)
    write_rows(folder / "requests.jsonl", requests)
    assert sorted(map(outline, read_tasks(folder))) == [["Open?", "Yes."], ["When?", "Now."]]
    write_rows(folder / "more.jsonl", [requests[1] | {"custom_id": "a"}])
    assert "its custom_id is also that of" in cli("data", folder)[2]


def test_a_row_of_litellms_spend_logs_has_its_request_as_text():
    lines = [
        {"request_id": line["response"]["id"], "call_type": "acompletion", "api_key": KEY, "messages": "{}"}
        | {"response": json.dumps(line["response"]), "proxy_server_request": json.dumps(line["request"])}
        for line in records(shopping())
    ]
    assert read_log([*lines, lines[0] | {"call_type": "aembedding"}]) == read_log(records(shopping()))


def observations(messages, trace, **columns):
    return [
        {"id": line["response"]["id"], "traceId": trace, "type": "GENERATION", "startTime": "2026-01-01 10:00:00"}
        | {"input": line["request"], "output": line["response"]["choices"][0]["message"], "tags": ["1"], **columns}
        for line in records(messages)
    ]


def test_langfuses_tables_have_a_column_for_each_score(tmp_path):
    rows = [*observations(shopping(), "a", Correctness=[1]), *observations(shopping("nuts"), "b", Correctness=[0])]
    expected = read_log(records(shopping(), score=1))
    assert read_log(rows) == expected
    with (tmp_path / "export.csv").open("w") as file:
        table = csv.DictWriter(file, rows[0])
        table.writeheader()
        table.writerows(
            {key: cell if isinstance(cell, str) else json.dumps(cell) for key, cell in row.items()} for row in rows
        )
    assert read_tasks(tmp_path / "export.csv") == expected


def test_langfuses_scores_refer_to_observations_traces_and_sessions():
    def snake_case(row):
        return {{"traceId": "trace_id", "startTime": "start_time"}.get(key, key): value for key, value in row.items()}

    eggs = observations(shopping("eggs"), "c")
    rows = [*observations(shopping(), "a"), *observations(shopping("nuts"), "b", sessionId="s"), *eggs]
    scores = [
        {"name": "quality", "value": 0, "session_id": "s", "trace_id": None, "data_type": "NUMERIC"},
        {
            "name": "quality",
            "value": "bad",
            "dataType": "CATEGORICAL",
            "subject": {"kind": "observation", "id": eggs[1]["id"]},
        },
        {"name": "quality", "value": 0, "string_value": "good", "data_type": "CATEGORICAL", "trace_id": "a"},
    ]
    expected = read_log(records(shopping(), score=1))
    assert read_log([*scores, *map(snake_case, rows)]) == expected
    assert read_log([{"data": rows, "meta": {}}, {"data": scores, "meta": {}}]) == expected

    trace = {"id": "b", "timestamp": "2026", "input": None, "output": None, "htmlPath": "/", "sessionId": "s"}
    whole = trace | {"observations": observations(shopping("nuts"), "b"), "scores": scores[:1]}
    assert read_log([whole, *rows[:4], scores[2]]) == expected


def test_a_score_whose_direction_is_unknown_must_be_named():
    rows = [*observations(shopping(), "a", Hallucination=[0]), *observations(shopping("nuts"), "b", Hallucination=[1])]
    with pytest.raises(InputError, match="not clear whether more is better: Hallucination"):
        read_log(rows)
    assert read_log(rows, score="hallucination", max_score=0) == read_log(records(shopping(), score=0), min_score=0)


def span(trace, item, **fields):
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.response.id": f"r{trace}",
        "gen_ai.input.messages": [{"role": "user", "parts": [{"type": "text", "content": item}]}],
        "gen_ai.output.messages": [{"role": "assistant", "parts": [{"type": "text", "content": "Yes."}]}],
    }
    ids = {"context": {"trace_id": trace, "span_id": f"{trace}1"}, "parent_id": f"{trace}2", "status": {}}
    return ids | {"name": "chat", "attributes": attributes} | fields


def test_opentelemetrys_evaluations_and_failed_root_spans_mark_failed_runs():
    evaluation = {
        "gen_ai.evaluation.name": "Relevance",
        "gen_ai.evaluation.score.label": "fail",
        "gen_ai.response.id": "rb",
    }
    event = {"event_name": "gen_ai.evaluation.result", "attributes": evaluation, "span_id": "0x0000", "trace_id": "0x0"}
    root = span("c", "", attributes={}, parent_id=None, status={"status_code": "ERROR"})
    root["context"]["span_id"] = "c2"
    tasks = read_log([event, root, span("a", "Figs?"), span("b", "Nuts?"), span("c", "Eggs?")])
    assert list(map(outline, tasks)) == [["Figs?", "Yes."]]


def test_of_tau_benchs_runs_the_five_successes_are_taught_with_all_the_logs_tools():
    file = shared("data/logs/tau_bench_airline.json")
    runs = json.loads(file.read_text())
    tasks = read_tasks(file.parent)
    assert {task.messages[1]["content"] for task in tasks} == {
        run["traj"][1]["content"] for run in runs if run["reward"]
    }
    assert len(tasks) == 5
    called = {call["function"]["name"] for run in runs for each in run["traj"] for call in each.get("tool_calls") or ()}
    assert all({tool["function"]["name"] for tool in task.tools} == called for task in tasks)


def test_trials_of_a_benchmarks_task_are_held_out_together():
    runs = [{"task_id": number // 2, "reward": 1, "traj": shopping(f"item {number}")} for number in range(4)]
    tasks = read_log([{"task_id": 9, "reward": 0.0, "traj": []}, *runs])
    assert (len(tasks), len({task.extra["split_key"] for task in tasks})) == (4, 2)


def test_whole_conversations_are_filtered_by_a_score_that_is_named(caplog):
    rows = [{"messages": shopping(item), "resolved": item == "figs"} for item in ("figs", "nuts")]
    assert len(read_log(rows)) == 2
    assert 'pass --logs.score "resolved"' in caplog.text
    assert [outline(task)[1] for task in read_log(rows, score="resolved")] == ["stock:figs"]


def test_a_chain_of_stored_responses_may_be_long_and_one_without_its_start_is_left_out(caplog):
    def stored(number, previous):
        output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Yes."}]}]
        request = {"input": f"Question {number}", "previous_response_id": previous and f"resp_{previous}"}
        return {"request": request, "response": {"id": f"resp_{number}", "object": "response", "output": output}}

    [task] = read_log([stored(-1, -2), stored(-2, -1), *(stored(n, n - 1) for n in range(1500, 0, -1))])
    assert outline(task)[::2] == [f"Question {number}" for number in range(1, 1501)]
    assert "Leaving out 2 of the log's records, such as log:1: it continues a conversation" in caplog.text


def test_no_garbled_record_raises_anything_but_an_input_error():
    def garbled(value):
        if rng.random() < 0.04:
            return rng.choice([None, 0, 1.5, True, "", "x", "{}", [], [[]], ["x"], {}, {"type": []}])
        if isinstance(value, dict):
            return {key: garbled(item) for key, item in value.items() if rng.random() > 0.02}
        return list(map(garbled, value)) if isinstance(value, list) else value

    rng = random.Random(0)
    messages = [user("Figs?"), *calls(("stock", "figs", "3")), says("3.")]
    run = {"task_id": 1, "reward": 1, "traj": messages}
    lines = [*records(messages, score=1), *observations(messages, "a", quality=[1]), span("a", "Figs?"), run]
    outcomes = set()
    for _ in range(300):
        try:
            outcomes.add(len(read_log([lines[0], *map(garbled, lines)])))
        except InputError:
            outcomes.add(0)
    assert len(outcomes) > 2
