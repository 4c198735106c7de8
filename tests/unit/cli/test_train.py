"""What `agentrl train` refuses."""

import re
import socket

import pytest

from tests.helpers.files import ROOT, write_rows
from tests.helpers.runs import TOY_ENV


def test_an_existing_run_is_never_overwritten(cli, tiny, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("precious")
    status, _, err = cli("train", "--model", tiny(), "--out", tmp_path)
    assert status == 2
    assert "already exists" in err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("metrics.jsonl", "precious")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.jsonl", "data: there is no file missing.jsonl"),
        ("--eval.data missing.jsonl", "eval.data: there is no file missing.jsonl"),
        ("--tools missing --data train", "no file or folder missing"),
        ("--template missing.jinja", "no file missing.jinja"),
        ("--env missing", "Built in: battle, bfcl, chat, dialogue, gsm8k, gsm8k_python, multiply, openenv, orders"),
        ("--model ./missing", "no folder ./missing"),
        ("--model {tmp}", "cannot load the folder"),
        ("--model {tmp}/old", "is a run. Pass its model"),
        ("--env {tmp}/stepless.py --data {tmp}/long.jsonl", "with reset and step"),
        ("--reward.model {tmp}", "reward.model: cannot load"),
        ("--reward.weights.anser 1", "there is no term anser"),
        ("--compute.device tpu", "no tpu"),
        ("--optim.lrr 1", "unknown setting"),
        ("--data {tmp}/long.jsonl", "the prompt of task 2 is too long"),
        ("--engine sglang --sglang.url http://127.0.0.1:{port} --sglang.retries 0", "cannot reach the SGLang server"),
        ("--engine sglang --sglang.url 127.0.0.1", "must look like"),
        ("--engine sglang --sglang.python {tmp}/python", "no program"),
    ],
)
def test_bad_input_is_named_before_the_model_loads_and_leaves_no_folder(cli, tiny, tmp_path, flags, message):
    write_rows(tmp_path / "long.jsonl", [{"messages": [{"role": "user", "content": "§" * n}]} for n in (1, 3000)])
    (tmp_path / "stepless.py").write_text(TOY_ENV.replace("def step", "def stop"))
    (tmp_path / "old").mkdir()
    (tmp_path / "old/run.json").touch()
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))  # ours, and not listening
        flags = flags.format(tmp=tmp_path, port=silent.getsockname()[1]).split()
        status, out, err = cli("train", "--model", tiny(), "--out", tmp_path / "run", *flags)
    assert status == 2
    assert out == ""
    assert message in err.splitlines()[-1]
    assert "Loading" not in err
    assert not (tmp_path / "run").exists()


def test_without_sglang_it_says_how_to_install_it(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.prefix", str(tmp_path / "venv"))
    monkeypatch.delenv("AGENTRL_SGLANG_PYTHON", raising=False)
    status, _, err = cli("train", "--engine", "sglang", "--out", tmp_path / "run")
    assert status == 2
    assert (ROOT / re.search(r"bash (\S+)", err)[1]).is_file()
