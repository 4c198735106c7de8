"""The benchmarks' scripts, run on tiny models. No time is asserted."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

from agentrl.config.config import Config
from agentrl.report.replay.export_data import training_groups
from tests.helpers.files import ROOT, read_lines, shared, write_rows
from tests.helpers.models import ARCHITECTURES, TINY_CONFIG

BENCHMARKS = ROOT / "benchmarks"


# Makes a process look like one on a host that has only torch, transformers, peft and what they need.
BARE_HOST = """
import sys
from importlib import metadata

for name in "aiohttp datasets docstring_parser jsonargparse jsonschema pyarrow pydantic referencing swanlab".split():
    sys.modules[name] = None
for name in "math_verify regress webencodings".split():
    sys.modules[name] = None

def version(name, installed_version=metadata.version):
    if name == "agentrl":
        raise metadata.PackageNotFoundError(name)
    return installed_version(name)

metadata.version = version
"""


def test_make_gpu_runs_all_its_parts_on_a_bare_host_and_writes_their_figures(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE_HOST)
    command = ["make", "gpu", "TINY=1", f"PYTHON={sys.executable}", f"OUT={tmp_path}"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr

    results = json.loads((tmp_path / "gpu.json").read_text())
    assert "passed" in results["tests"]["last_line"][0]
    tolerance = 0.05 if torch.cuda.is_available() else 1e-4
    assert results["update"]["figures"][-1]["grad_norm_gap"] < tolerance
    assert [figures["cuda_graphs"] for figures in results["decode"]["figures"]] == [False, True]
    [steps] = results["steps"]["figures"]
    assert len(steps["seconds"]) == 3
    assert all(steps["reward/model"])


def test_the_rollout_loop_holds_1024_episodes_at_once(tiny):
    script = f"import asyncio, json, rollouts; print(json.dumps(asyncio.run(rollouts.measure({tiny()!r}, 1024, 15))))"
    process = subprocess.run([sys.executable, "-c", script], cwd=BENCHMARKS, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr

    summary = json.loads(process.stdout)
    assert summary["turns"] == 2048
    assert summary["at_once"] == 1024


EVEN_REPLIES = """
from agentrl import Environment, Observation, Step

class Even(Environment):
    rewards = ("success",)

    def load_tasks(self, split):
        return [{"messages": [{"role": "user", "content": f"{split} {n}"}], "hint": "Be brief."} for n in range(12)]

    async def reset(self, task):
        return Observation(task.messages)

    async def step(self, reply):
        return Step(done=True)

    def succeeded(self, episode):
        return episode.stop == "done" and len(episode.ids) % 2 == 0
"""


def last_line(*arguments):
    process = subprocess.run([sys.executable, *map(str, arguments)], cwd=BENCHMARKS, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def test_the_suites_control_gets_rls_tasks_rollouts_and_hints_and_nothing_is_done_twice(tiny, tmp_path):
    (tmp_path / "even.py").write_text(EVEN_REPLIES)
    script = f"import learning as l; l.TASKS = dict(even=l.Benchmark({str(tmp_path / 'even.py')!r})); l.main()"
    command = ["-c", script, "--model", tiny(), "--out", tmp_path, "--steps", 2, "--batch", 6]
    task = last_line(*command)["tasks"]["even"]

    figures = task["by_seed"]["0"]
    assert figures["rl_against_start"]["this"] == figures["rejection_against_rl"]["other"] == task["rl"]
    assert figures["rl_against_start"]["other"] == task["start"]
    assert figures["rl_rollouts"] <= figures["rejection_rollouts"] < figures["rl_rollouts"] + 12

    folder = tmp_path / "even-0"
    groups = [group.episodes for samples in folder.glob("*-samples") for group in training_groups(samples, None)]
    assert sorted(group[0].task.id for group in groups) == sorted(
        group.episodes[0].task.id for group in training_groups(folder / "rl", None)
    )
    hints = {(any(episode.success for episode in group[:2]), group[1].hint, group[-1].hint) for group in groups}
    assert hints == {(True, None, None), (False, None, "Be brief.")}
    rows = read_lines(folder / "rejection-2.jsonl")
    assert len(rows) == sum(any(episode.success for episode in group) for group in groups)
    assert "Be brief" not in json.dumps(rows)

    written = {path: path.stat().st_mtime_ns for path in folder.glob("**/episodes*") if path.is_file()}
    assert last_line(*command)["tasks"]["even"] == task
    assert {path: path.stat().st_mtime_ns for path in written} == written

    other = subprocess.run([sys.executable, *map(str, command), "--batch=2"], cwd=BENCHMARKS, capture_output=True)
    assert other.returncode == 1
    assert b"holds a trial with other settings" in other.stderr


def test_in_the_race_trl_has_at_least_our_time_and_its_adapter_is_evaluated(tmp_path):
    pytest.importorskip("trl")
    model = tmp_path / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(Config.model)  # TRL's side reads only Granite's replies
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(**TINY_CONFIG | ARCHITECTURES["llama"] | tokens)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
    tokenizer.save_pretrained(model)

    script = "import race; race.SHARES = (1.0,); race.main()"
    sizes = "--steps 1 --batch 1 --curriculum.search 0 --rollout.max_new_tokens 2 --eval.limit 2 --rates 1e-3"
    result = last_line("-c", script, "--model", model, "--out", tmp_path, *sizes.split())

    [(our_minutes, _)] = result["agentrl"]
    [(trl_minutes, _)] = result["trl"]["0.001"]
    assert 0 < our_minutes <= trl_minutes
    [record] = read_lines(tmp_path / "tools-0/trl-0.001.jsonl")
    assert sum(step["seconds"] for step in record["steps"][:-1]) < our_minutes * 60
    assert len(list(tmp_path.glob("tools-0/trl-*-heldout/report.json"))) == 1


def test_the_tasks_from_seal_tools_are_apart_from_bfcl_and_offer_just_the_tools_that_they_should():
    data = pytest.importorskip("bfcl_eval").__path__[0] + "/data"
    source = shared("data/seal_tools")
    script = (
        "import json, pathlib, sys, seal_tools; print(json.dumps(seal_tools.make_tasks(pathlib.Path(sys.argv[1]))))"
    )
    splits = last_line("-c", script, source)
    tasks = splits["train"] + splits["tuning"]
    assert len({task["messages"][0]["content"] for task in tasks}) == len(tasks) == 704

    rows = {row["id"]: row for file in [*source.glob("dev*"), *source.glob("test*")] for row in read_lines(file)}
    in_bfcl = {
        function["name"]
        for category in ("simple_python", "multiple", "parallel", "parallel_multiple", "irrelevance")
        for row in read_lines(f"{data}/BFCL_v4_{category}.json")
        for function in row["function"]
    }
    for task in tasks:
        offered = {tool["function"]["name"] for tool in task["tools"]}
        needed = {call["api"] for call in rows[task["id"]]["calling"]}
        assert offered & needed == (needed if task["calls"] else set())
        assert not offered & in_bfcl
        assert "API_call" not in json.dumps(task["calls"])
    assert sum(not task["calls"] for task in tasks) == 176


def test_the_leaderboard_takes_arguments_in_a_string_for_no_call_and_agentrl_for_a_call(tiny, tmp_path):
    pytest.importorskip("bfcl_eval")
    arguments = {"base": 10, "height": 5}
    calls = [{"name": "calculate_triangle_area", "arguments": form} for form in (arguments, json.dumps(arguments))]
    command = ["leaderboard.py", "--model", tiny(), "--out", tmp_path, "--limit", 1]
    command += ["--category", "simple_python", "--category", "irrelevance"]

    def scores():
        return [(own["official"], own["agentrl"]) for own in last_line(*command)["categories"].values()]

    assert scores() == [(0, 0), (100, 100)]  # a random model calls nothing
    for call, expected in zip(calls, ([(100, 100), (0, 0)], [(0, 100), (100, 0)]), strict=True):
        for path in tmp_path.glob("**/*-replies.jsonl"):
            write_rows(path, [{"text": f"<tool_call>\n{json.dumps(call)}\n</tool_call>", "cut_off": False}])
        assert scores() == expected


def measure(*call):
    """One measurement of run.py."""
    function, *arguments = call
    return last_line("run.py", "--call", function, json.dumps(arguments))


def test_the_operations_of_a_sampling_pass_do_not_grow_with_its_streams(tiny):
    counts = measure("operations.main", tiny())
    assert 0 < counts["ops_per_pass_256"] <= 1.2 * counts["ops_per_pass_8"]
    assert 0 < counts["ops_per_pass_graphed_256"] < counts["ops_per_pass_256"] / 2
    assert 0 < counts["ops_per_pass_cpu_256"] <= 1.2 * counts["ops_per_pass_cpu_8"]


def test_with_partial_rollouts_slow_episodes_keep_their_share(tiny):
    script = f"import json, stragglers; print(json.dumps(stragglers.measure({tiny()!r}, steps=4, tool_seconds=0.05)))"
    process = subprocess.run([sys.executable, "-c", script], cwd=BENCHMARKS, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr

    results = json.loads(process.stdout)
    assert results["partial"]["episodes"] == results["whole"]["episodes"] == 128
    assert results["partial"]["slow_share"] == pytest.approx(results["whole"]["slow_share"])
    assert results["whole"]["slow_share"] > 0
