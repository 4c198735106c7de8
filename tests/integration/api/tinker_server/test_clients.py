"""The real Tinker and MinT clients, each in its own environment, against the real server on loopback."""

import json
import os
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tests.helpers.api import naive_loss, random_data, saved_gradients
from tests.helpers.files import ROOT
from tests.helpers.models import SMOL, VOCAB
from tests.helpers.processes import require
from tests.helpers.serving import KEY, lossy_proxy, start_server

# A part of the error that each refused call of client_session.py must give.
EXPECTED_ERRORS = {
    "unknown token": "vocabulary",
    "unknown loss": "dro is not",
    "bad name": "no path",
    "taken name": "overwrite",
    "too many samples": "num_samples",
    "unsupported option": "topk_prompt",
    "other model": "--alias",
    "unsupported route": "does not support",
    "wrong key": "key is",
}


class InstalledClient(NamedTuple):
    module: str
    python: Path


@pytest.fixture(params=["tinker", "mint"])
def client(request):
    python = ROOT / f".venv-{request.param}/bin/python"
    require(python.exists(), "needs the clients: run make clients")
    return InstalledClient(request.param, python)


def client_environment(url):
    """Points both clients at our server, whatever the developer's own variables say."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("TINKER_", "MINT_"))}
    return inherited | {"TINKER_BASE_URL": url, "MINT_BASE_URL": url, "TINKER_API_KEY": KEY, "TINKER_TELEMETRY": "0"}


def run_stage(client, url, stage, **arguments):
    """Run a stage of client_session.py, and return its report."""
    command = [client.python, "-P", ROOT / "tests/helpers/client_session.py", client.module, stage]
    process = subprocess.run(
        command, input=json.dumps(arguments), capture_output=True, text=True, timeout=900, env=client_environment(url)
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return json.loads(process.stdout)


def tokens_of(replies):
    return [tuple(reply["tokens"]) for reply in replies]


def test_a_client_trains_samples_saves_and_reloads_after_a_restart(client, tiny, tmp_path):
    rows = random_data(4)
    with start_server(tiny(), tmp_path / "state") as server:
        trained = run_stage(client, server.url, "train", model=tiny(), rows=rows)
    with start_server(tiny(), tmp_path / "state") as server:
        reloaded = run_stage(client, server.url, "reload", state_path=trained["state_path"], rows=rows)
        server.process.terminate()
        assert server.process.wait(300) == 128 + signal.SIGTERM

    # The loss falls, and the state that was saved after the first step repeats the second.
    first_step = trained["first_step"]
    second_step = trained["second_step"]
    assert first_step["after"] < first_step["before"]
    assert second_step["before"] == first_step["after"]
    assert reloaded["with_optimizer"] == second_step
    assert reloaded["without_optimizer"]["before"] == second_step["before"]
    assert reloaded["without_optimizer"] != second_step

    # A sampler keeps the weights that it was made with.
    base_tokens = tokens_of(trained["base_replies"])
    trained_tokens = tokens_of(trained["trained_replies"])
    assert tokens_of(trained["untrained_replies"]) == base_tokens
    assert tokens_of(trained["untrained_replies_again"]) == base_tokens
    assert trained_tokens != base_tokens
    assert len(set(trained_tokens)) == 3
    assert trained["vocabulary"] == VOCAB

    # Scoring a reply gives the log-probs that it was sampled with, after those of the three prompt tokens.
    assert trained["scored_logprobs"][0] is None
    assert trained["scored_logprobs"][3:] == pytest.approx(trained["trained_replies"][0]["logprobs"], abs=1e-4)

    for reply in (trained["stopped_by_id"], trained["stopped_by_text"]):
        assert tuple(reply["tokens"]) == trained_tokens[0][:4]
        assert reply["stop"] == "stop"

    # Each refused call says why, and leaves no trace.
    assert trained["errors"].keys() == EXPECTED_ERRORS.keys()
    for name, expected in EXPECTED_ERRORS.items():
        assert expected in trained["errors"][name]
    assert trained["third_step"]["before"] == second_step["after"]
    assert [path.name for path in tmp_path.iterdir()] == ["state"]


def test_gradients_are_plain_torchs_when_batches_are_split_and_sent_twice(client, tiny, tmp_path):
    rows = random_data(1100)
    batch_sizes = {"cross_entropy": 5, "importance_sampling": 1100, "ppo": 5, "cispo": 5}
    with start_server(tiny(), tmp_path) as server, lossy_proxy(server.url) as proxy:
        report = run_stage(client, proxy.url, "gradients", model=tiny(), rows=rows, batch_sizes=batch_sizes)

    lost_batches = [request for request in proxy.lost if request.path.endswith("backward")]
    assert len(lost_batches) == 6  # the first step's and one for each loss, but the large batch came in two parts

    [folder] = tmp_path.glob("*/weights")
    for name, batch_size in batch_sizes.items():
        clip = (0.5, 1.5) if name == "cispo" else None
        loss, logprobs, gradients = naive_loss(folder / "before", rows[:batch_size], name, clip)

        assert report[name]["loss"] == pytest.approx(loss, rel=1e-4, abs=1e-2)
        for served_row, naive_row in zip(report[name]["logprobs"], logprobs, strict=True):
            assert served_row == pytest.approx(naive_row, abs=1e-4)
        torch.testing.assert_close(saved_gradients(folder / name), gradients, atol=1e-4 * batch_size, rtol=1e-3)


def test_the_script_trains_the_real_model_and_outlives_its_server(client, tmp_path):
    settings = "MIN_FACTOR=2\nexport MAX_FACTOR='12'\nBATCH=4  # small\nHELD_OUT=4\nSTEPS=2\nMAX_TOKENS=16\nRANK=2"
    (tmp_path / ".env").write_text(settings)
    command = [client.python, ROOT / "trainer/multiply_client.py"]

    with start_server(SMOL, tmp_path / "state") as first_server:
        options = {"cwd": tmp_path, "env": client_environment(first_server.url), "text": True}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as script:
            try:
                records = [json.loads(script.stdout.readline()) for _ in range(2)]
                first_server.process.kill()
                first_server.process.wait()

                with start_server(SMOL, tmp_path / "state", f"--port={first_server.port}"):
                    out, err = script.communicate(timeout=900)
                    second_run = subprocess.run(command, capture_output=True, timeout=900, **options)
            finally:
                script.kill()
    records += [json.loads(line) for line in out.splitlines()]

    assert script.returncode == 0, err
    assert "Trying again" in err
    assert [record["step"] for record in records] == [0, 1, 2, 2], err
    assert any(record.get("trained_on") for record in records)
    assert json.loads(second_run.stdout) == records[-1]  # it resumes at the end, and only evaluates
