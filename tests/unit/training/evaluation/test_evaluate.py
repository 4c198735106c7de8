"""`agentrl eval`, from its flags to its report and its files."""

import json
import re

import pytest

from agentrl.training.evaluation.statistics import wilson_interval
from tests.helpers.episodes import call
from tests.helpers.files import read_lines, write_rows

CALL_F = {"name": "f", "arguments": {"x": 1, "y": [2]}}
CALL_G = {"name": "g", "arguments": {}}
QUESTION = [{"role": "user", "content": "Q"}]


@pytest.fixture
def evaluate(cli, tmp_path):
    """Evaluates predictions on rows, and returns the report and the lines of results.jsonl.

    Rows and predictions get their ids by position. A prediction of None is left out.
    """

    def run(rows, predictions, *flags):
        tasks = [{"id": index, "messages": QUESTION, **row} for index, row in enumerate(rows)]
        lines = [{"id": index, **line} for index, line in enumerate(predictions) if line is not None]
        data = write_rows(tmp_path / "data", tasks)
        saved = write_rows(tmp_path / "saved", lines)
        command = ["eval", "--data", data, "--predictions", saved, *flags]
        out = tmp_path / f"out{len(list(tmp_path.iterdir()))}"

        status, report, err = cli(*command, "--json", "--out", out)
        assert status == 0, err
        status, _, err = cli(*command)  # the report can be printed as tables too
        assert status == 0, err
        return json.loads(report), read_lines(out / "results.jsonl")

    return run


def call_f(**arguments):
    return {"name": "f", "arguments": arguments}


def test_native_rows_are_matched_strictly_in_any_order(evaluate):
    cases = [
        ([CALL_G, call_f(y=[2.0], x=1)], []),
        ([CALL_G, call_f(x=True, y=[2])], ["f: x is wrong"]),
        ([CALL_G, call_f(x="1", y=[2])], ["f: x is wrong"]),
        ([CALL_G, call_f(x=1)], ["f: y is missing"]),
        ([CALL_G, call_f(x=1, y=[2], z=0)], ["f: z is not expected"]),
        ([CALL_F, CALL_F], ["f in place of g"]),
        ([CALL_F, CALL_G, CALL_G], ["needless g"]),
        ([CALL_F], ["no call to g"]),
        ([CALL_F, {"name": "g", "arguments": [1]}], ["malformed call"]),
    ]
    rows = [{"calls": [CALL_F, CALL_G]}] * len(cases)
    report, lines = evaluate(rows, [{"calls": calls} for calls, _ in cases])

    for line, (_, mistakes) in zip(lines, cases, strict=True):
        assert line["mistakes"] == mistakes
        assert line["correct"] is (not mistakes)
    assert lines[0]["reward"] is None

    assert report["call_accuracy"] == 1 / 9
    assert report["name_accuracy"] == 6 / 9
    assert report["argument_accuracy"] == 1 / 6
    assert report["malformed_rate"] == 1 / 9
    assert report["answer_accuracy"] is None
    assert report["needless_call_rate"] is None
    assert report["mistakes"][0] == {"mistake": "f: x is wrong", "count": 2}
    assert report["tools"]["g"]["rows"] == 9
    assert report["intervals"]["call_accuracy"] == wilson_interval([1] + [0] * 8)


def test_missing_answers_needless_calls_and_missing_rows_count_as_wrong(evaluate):
    call_and_answer = {"calls": [CALL_G], "answers": ["7"]}
    no_call = {"calls": []}
    rows = [call_and_answer, call_and_answer, no_call, no_call, no_call, {"answers": ["7"]}]
    predictions = [
        {"text": call("g") + "It is 7."},
        {"calls": [CALL_G]},
        {"text": "Hi."},
        {"text": call("g")},
        None,
        {"text": "8"},
    ]
    report, lines = evaluate(rows, predictions)

    assert [line["correct"] for line in lines] == [True, False, True, False, False, False]
    assert lines[0]["calls"] == [CALL_G]
    assert report["rows"] == 6
    assert report["missing"] == 1
    assert report["call_accuracy"] == 0.6
    assert report["answer_accuracy"] == 0.5


def test_a_line_of_results_has_its_keys_in_the_documented_order(evaluate):
    _, [line] = evaluate([{"calls": [CALL_G]}], [{"calls": [CALL_G]}])
    assert list(line) == [
        "id",
        "correct",
        "calls_correct",
        "names_correct",
        "answer_correct",
        "mistakes",
        "calls",
        "answer",
        "replies",
        "stop",
        "reward",
        "task",
    ]


def test_predicted_text_is_parsed_in_the_syntax_that_is_named(evaluate):
    report, _ = evaluate([{"calls": [CALL_G]}], [{"text": "[TOOL_CALLS]g[ARGS]{}"}], "--syntax=mistral")
    assert report["call_accuracy"] == 1


def test_predictions_get_a_reward_from_an_environment(evaluate):
    multiply = {"name": "calculate_math", "arguments": {"expression": "6*7"}}
    rows = [{"calls": [multiply], "answers": ["42"]}] * 2
    predictions = [{"calls": [multiply], "answer": "42"}, {"text": "41"}]
    _, lines = evaluate(rows, predictions, "--env=tools")
    assert [line["reward"] for line in lines] == [1.25, 0]


def test_several_samples_of_a_row_give_pass_at_k(evaluate):
    right = {"id": 0, "calls": [CALL_G]}
    predictions = [right] + [{"id": 0, "calls": []}] * 3 + [{"id": 1, "calls": []}] * 4
    report, lines = evaluate([{"calls": [CALL_G]}] * 2, predictions, "--samples=4")

    assert report["pass@1"] == 0.125
    assert report["pass@2"] == 0.25
    assert report["pass@4"] == 0.5
    assert [len(line["samples"]) for line in lines] == [4, 4]


def test_the_baseline_may_be_predictions_or_earlier_results(evaluate, tmp_path):
    rows = [{"calls": [CALL_G]}] * 10
    right = {"calls": [CALL_G]}
    wrong = {"calls": []}
    baseline = [{"id": index, **line} for index, line in enumerate([right] * 2 + [wrong] * 8)]
    _, baseline_results = evaluate(rows, baseline)

    for against in (write_rows(tmp_path / "other", baseline), write_rows(tmp_path / "results", baseline_results)):
        report, _ = evaluate(rows, [wrong] + [right] * 9, "--against", against)
        comparison = report["against"]["call_accuracy"]
        assert comparison["this"] == 0.9
        assert comparison["other"] == 0.2
        assert comparison["better"] == 8
        assert comparison["worse"] == 1
        assert comparison["p_value"] == 20 / 512


def test_results_on_other_data_are_refused_as_a_baseline(cli, evaluate, tmp_path):
    report, _ = evaluate([{"answers": [4]}], [{"answer": 4}])
    assert report["accuracy"] == 1

    [earlier] = tmp_path.glob("out*")
    other_data = write_rows(tmp_path / "other", [{"id": 0, "messages": QUESTION, "answer": 5}])
    status, _, err = cli("eval", "--data", other_data, "--predictions", tmp_path / "saved", "--against", earlier)
    assert status == 2
    assert "results on other data" in err


def test_two_models_are_compared_on_several_samples(cli, tiny):
    flags = ["--data=heldout", "--eval.limit=3", "--rollout.max_new_tokens=3", "--samples=2", "--json"]
    _, out, _ = cli("eval", "--model", tiny(), "--against", tiny(seed=1), *flags)
    report = json.loads(out)
    assert report["counts"]["pass@2"] == 3
    assert report["against"]["accuracy"]["rows"] == 3


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([{"id": "heldout-0"}], ':1: .*"calls", "text" or'),
        ([{"id": "heldout-0", "calls": 1}], ":1: calls must be a list"),
        ([{"id": "heldout-0", "text": ""}] * 2, ":2: .*too often"),
        ([{"id": "x", "text": ""}], " has no prediction for any row"),
    ],
)
def test_bad_predictions_exit_2(cli, tmp_path, lines, message):
    status, out, err = cli("eval", "--data=heldout", "--predictions", write_rows(tmp_path / "p", lines))
    assert status == 2
    assert out == ""
    assert re.search(f"/p{message}", err), err
