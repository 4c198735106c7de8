"""On-policy distillation, through the command."""

import json
import shutil
from statistics import fmean

import pytest
import transformers

from agentrl.training.setup.checks.memory import count_parameters
from agentrl.training.setup.teacher import PROBE_IDS
from tests.helpers.agents import agent_flags
from tests.helpers.models import VOCAB, tiny_tokenizer
from tests.helpers.recipes import metric_lines, refusal_before_loading
from tests.helpers.runs import record, stop_after
from tests.helpers.sglang_stand_in import skip_backoff
from tests.helpers.teachers import (
    assert_server_teaches_as_local,
    distill_flags,
    save_with_other_ids,
    teacher_stand_in,
)


@pytest.fixture
def teacher(tiny):
    return tiny("qwen3", 1)


@pytest.fixture
def server(teacher):
    with teacher_stand_in(teacher) as server:
        yield server


@pytest.fixture
def refusal(cli, tiny, tmp_path, monkeypatch):
    """The message with which the recipe refuses these flags."""
    return lambda flags: refusal_before_loading(cli, monkeypatch, tiny(), tmp_path, f"--config distill {flags}")


def test_the_kl_falls_though_all_rewards_are_equal(cli, tiny, teacher, tmp_path):
    flags = [*distill_flags(tmp_path, tiny(), 12), f"--teacher.model={teacher}", "--reward.weights.low_ids=0"]
    status, _, err = cli(*flags, "--lora.rank=0", "--optim.lr=0.01", "--group=32", "--checkpoint.every=0")
    assert status == 0, err

    lines = metric_lines(tmp_path / "run")
    kls = [line["teacher_kl"] for line in lines]
    assert {line["reward"] for line in lines} == {0}
    assert fmean(kls[-3:]) < 0.7 * kls[0], kls
    assert "teacher_kl" in err
    assert "equal rewards" not in err


def test_a_teacher_that_is_the_student_has_nothing_to_teach(cli, terse, tmp_path):
    status, _, err = cli(*distill_flags(tmp_path, terse, 1), f"--teacher.model={terse}", "--group=1")
    assert status == 0, err

    [line] = metric_lines(tmp_path / "run")
    assert line["turns"] == 2
    assert line["teacher_kl"] == pytest.approx(0, abs=1e-5)
    assert line["grad_norm"] < 1e-4
    assert "--group 1" not in err


def test_a_resumed_run_equals_an_unbroken_one_and_its_model_can_teach(cli, terse, teacher, tmp_path, monkeypatch):
    flags = [
        *distill_flags(tmp_path, terse, 3),
        "--teacher.reward_weight=0.5",
        "--eval.every=2",
        "--checkpoint.every=1",
    ]
    assert cli(*flags, f"--teacher.model={teacher}", "--out", tmp_path / "unbroken")[0] == 0
    with monkeypatch.context() as patch:
        stop_after(patch, "train", 2)
        assert cli(*flags, f"--teacher.model={teacher}")[0] == 9
    status, _, err = cli("train", "--resume", "--out", tmp_path / "run")
    assert status == 0, err
    assert "Resuming after" in err
    assert record(tmp_path / "run") == record(tmp_path / "unbroken")

    monkeypatch.chdir(tmp_path)
    status, _, err = cli(*flags, "--teacher.model=run/model", "--steps=1", "--out=next")
    assert status == 0, err
    assert str(tmp_path / "run/model") in (tmp_path / "next/config.yaml").read_text()
    assert abs(metric_lines(tmp_path / "next")[0]["teacher_kl"]) > 1e-3


def test_an_agent_with_branches_learns_from_a_teacher_with_more_padding(cli, terse, teacher, tmp_path):
    padded = shutil.copytree(teacher, tmp_path / "padded")
    model = transformers.AutoModelForCausalLM.from_pretrained(padded)
    model.resize_token_embeddings(VOCAB + 64, mean_resizing=False)
    model.save_pretrained(padded)

    flags = [*agent_flags(tmp_path, terse), "--steps=1", "--group=2", "--eval.every=0"]
    status, _, err = cli(*flags, "--config=distill", f"--teacher.model={padded}")
    assert status == 0, err
    [line] = metric_lines(tmp_path / "run")
    assert line["branches"] == 3
    assert line["teacher_kl"] > 0.1
    assert line["grad_norm"] > 0


def test_a_server_teaches_as_the_local_model_does_and_is_only_read(cli, terse, teacher, server, tmp_path, monkeypatch):
    server.key = "a-key"
    monkeypatch.setenv("MY_KEY", "a-key")
    flags = [f"--teacher.url={server.url}/v1", "--teacher.key_env=MY_KEY"]
    assert_server_teaches_as_local(cli, tmp_path, terse, teacher, flags)

    assert {request.route for request in server.received} == {"/v1/models", "/detokenize", "/generate"}
    assert "a-key" not in (tmp_path / "served/config.yaml").read_text()


def test_when_the_server_is_lost_the_last_step_is_saved(cli, terse, teacher, server, tmp_path, monkeypatch):
    skip_backoff(monkeypatch)
    answer = server.answer
    first_step = tmp_path / "run/episodes/train-000001.jsonl"
    server.answer = lambda route, body: None if first_step.exists() else answer(route, body)

    status, _, err = cli(*distill_flags(tmp_path, terse), f"--teacher.model={teacher}", f"--teacher.url={server.url}")
    assert status == 1, err
    assert "cannot reach the teacher server" in err
    assert (tmp_path / "run/checkpoints/000001").is_dir()


def test_a_dry_run_tries_the_teacher(cli, terse, teacher, server, tmp_path):
    flags = [*distill_flags(tmp_path, terse), f"--teacher.model={teacher}", f"--teacher.url={server.url}"]
    status, out, err = cli(*flags, "--dry_run", "--rollout.temperature=0.5")
    assert status == 0, err
    assert "The run can start" in out
    assert "match the teacher at temperature 1" in err
    assert len(server.bodies("/generate")) > 1  # the first is the probe
    assert not (tmp_path / "run").exists()


def test_doctor_checks_the_teacher_and_counts_its_weights(cli, tiny, teacher):
    def doctor(*flags):
        status, out, _ = cli("doctor", "--json", "--config=distill", "--model", tiny(), *flags)
        return status, {check["name"]: check for check in json.loads(out)["checks"]}

    status, checks = doctor()
    assert (status, checks["teacher"]["status"]) == (1, "fail")

    status, checks = doctor("--teacher.model", teacher)
    parameters = sum(count_parameters(transformers.AutoConfig.from_pretrained(m), False) for m in (tiny(), teacher))
    assert (status, checks["teacher"]["status"]) == (0, "ok")
    assert checks["memory"]["detail"].startswith(f"{parameters:,} parameters")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Pass --teacher.model"),
        ("--teacher.reward_weight 1", "Pass --teacher.model"),
        ("--teacher.model ./nowhere", "teacher.model: there is no folder"),
        ("--teacher.model {teacher} --loss.name sft", "recorded replies"),
        ("--teacher.model {teacher} --curriculum.refill 2", "equal rewards"),
        ("--teacher.model {teacher} --loss.name ppo", "teacher.reward_weight is 0"),
        ("--teacher.model {teacher} --teacher.kl_weight 0", "must be above 0"),
        ("--teacher.model {teacher} --teacher.url localhost", "teacher.url must look like"),
    ],
)
def test_settings_that_make_no_sense_are_refused(refusal, teacher, flags, message):
    assert message in refusal(flags.format(teacher=teacher))


def test_another_tokenizer_is_refused_with_the_difference(refusal, teacher, tmp_path):
    other = shutil.copytree(teacher, tmp_path / "other")
    save_with_other_ids(other)
    assert "different tokenizer: the id 300 is" in refusal(f"--teacher.model {other}")

    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(other)
    assert f"it has {VOCAB + 1} tokens, and the policy's has {VOCAB}" in refusal(f"--teacher.model {other}")

    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer.add_prefix_space = True
    tokenizer.save_pretrained(other)
    assert "splits text into them differently" in refusal(f"--teacher.model {other}")


def test_a_server_that_cannot_be_this_teacher_is_refused(server, refusal, teacher, tmp_path):
    flags = f"--teacher.model {teacher} --teacher.url {server.url}"
    assert "Pass --rollout.max_tokens 504" in refusal(flags)
    flags += " --rollout.max_tokens 504"

    alias = server.url.replace("127.0.0.1", "localhost")
    assert "a server of its own" in refusal(f"{flags} --engine sglang --sglang.url {alias}")
    assert f"holds {teacher}, not another" in refusal(f"{flags} --teacher.model another")

    other = shutil.copytree(teacher, tmp_path / "other")
    server.tokenizer = save_with_other_ids(other)
    assert "different tokenizer: the id 300 is" in refusal(flags)

    server.tokenizer = None  # then the model's name must lead to it
    server.card["id"] = str(other)
    assert "different tokenizer: the id 300 is" in refusal(f"{flags} --teacher.model {other}")
    server.card["id"] = "/on/its/host"
    assert "--skip-tokenizer-init" in refusal(f"{flags} --teacher.model /on/its/host")

    server.card["owned_by"] = "someone"
    assert "does not answer like an SGLang or vLLM server" in refusal(flags)
    server.key = "a-key"
    assert "--teacher.key_env" in refusal(flags)


@pytest.mark.parametrize(
    ("engine", "answer", "message"),
    [
        ("vllm", (404, {}), "--enable-scale-out"),
        ("sglang", (200, {"meta_info": {"input_token_logprobs": [[-1.0]] * 5}}), "a log-prob for each token"),
        ("sglang", (200, {"meta_info": {"input_token_logprobs": [[3.0]] * len(PROBE_IDS)}}), "gives logits"),
    ],
)
def test_a_server_that_cannot_score_is_refused(server, refusal, teacher, engine, answer, message):
    server.card["owned_by"] = engine
    answer_otherwise = server.answer
    server.answer = lambda route, body: answer if route.endswith("/generate") else answer_otherwise(route, body)
    assert message in refusal(f"--teacher.model {teacher} --teacher.url {server.url} --rollout.max_tokens 256")
