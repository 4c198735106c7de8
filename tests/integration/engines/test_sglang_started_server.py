"""Training through real SGLang servers that agentrl starts itself, on the CPU."""

import itertools
import os
import signal
import subprocess

import psutil
import pytest

from agentrl.config.settings import ServerSettings
from agentrl.engines.remote.backend import GIB, GpuPlace
from agentrl.engines.sglang.backend import SglangBackend
from agentrl.engines.sglang.flags import server_flags
from tests.helpers.files import read_lines
from tests.helpers.models import SMOL, make_policy
from tests.helpers.processes import alive, wait_until
from tests.helpers.runs import toy_flags
from tests.helpers.servers import agentrl_process, assert_on_policy, listening_addresses, servers_of

pytestmark = pytest.mark.usefixtures("sglang_python")


def wait_for_step(run, step):
    assert any(line.split()[:2] == ["train", str(step)] for line in run.stderr)


def descendant_pids():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def test_the_real_model_trains_on_a_server_that_agentrl_starts_and_stops(cli, tmp_path):
    pids_before = descendant_pids()
    flags = "--config smollm2 --engine sglang --warm_start.steps 3 --steps 2 --batch 2 --group 4 --eval.limit 2"

    status, _, err = cli("train", *flags.split(), "--compute.device", "cpu", "--model", SMOL, "--out", tmp_path)

    assert status == 0, err
    assert_on_policy(tmp_path, 2)
    assert read_lines(tmp_path / "metrics.jsonl")[-2]["turns"] > 1
    assert descendant_pids() <= pids_before
    assert not list(tmp_path.glob("*/model.safetensors"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_started_server_listens_on_loopback_and_ends_with_the_run(tiny, tmp_path, stop):
    with agentrl_process(*toy_flags(tmp_path, tiny(), 5000), "--engine=sglang") as run:
        assert any(line.startswith("train") for line in run.stderr)
        children = psutil.Process(run.pid).children(recursive=True)
        assert listening_addresses(children) == {"127.0.0.1"}

        run.send_signal(stop)
        _, err = run.communicate(timeout=300)

    assert "Traceback" not in err
    if stop == signal.SIGKILL:
        assert run.returncode == -stop
    else:
        assert run.returncode == 128 + stop
        assert list(tmp_path.glob("run/checkpoints/0*"))
    wait_until(lambda: not any(alive(child.pid) for child in children))


def test_a_server_that_is_killed_in_mid_run_comes_back_with_the_current_weights(tiny, tmp_path):
    with agentrl_process(*toy_flags(tmp_path, tiny(), 12), "--engine=sglang", "--eval.every=0") as run:
        wait_for_step(run, 4)
        [server] = servers_of(run.pid)
        os.killpg(server.pid, signal.SIGKILL)
        _, err = run.communicate(timeout=1800)

    assert run.returncode == 0, err
    assert "Starting another SGLang server" in err
    assert_on_policy(tmp_path / "run", 12)


def test_a_server_that_fails_to_start_shows_its_output(cli, tiny, tmp_path):
    status, _, err = cli(*toy_flags(tmp_path, tiny()), "--engine=sglang", "--sglang.args=[--no-such-flag]")

    assert status == 1, err
    assert "--no-such-flag" in err


def test_two_servers_go_on_when_one_is_killed_and_it_rejoins_with_the_current_weights(tiny, tmp_path):
    flags = [*toy_flags(tmp_path, tiny(), 60), "--engine=sglang", "--sglang.servers=2", "--sglang.weights=adapter"]
    flags += ["--optim.lr=0.0005", "--eval.every=0", "--sglang.take_turns=true", "--config=cispo"]

    # Episodes are slow while this file exists. They wait at their start, as a reply that is cut off skips `step`.
    slow_marker = tmp_path / "slow"
    delay = f"import os, time; time.sleep(0.25 if os.path.exists({str(slow_marker)!r}) else 0)"
    env = tmp_path / "toy.py"
    env.write_text(env.read_text().replace("return Observation", f"{delay}; return Observation"))

    with agentrl_process(*flags) as run:
        wait_for_step(run, 3)
        first, second = servers_of(run.pid)
        os.killpg(first.pid, signal.SIGKILL)
        slow_marker.touch()  # so that the run outlasts the restart
        output_until_rejoin = "".join(itertools.takewhile(lambda line: "ours again" not in line, run.stderr))

        os.killpg(second.pid, signal.SIGKILL)  # so that the one that came back does all the work
        slow_marker.unlink()
        run.communicate(timeout=900)

    assert run.returncode == 0, output_until_rejoin
    assert "goes to the other servers" in output_until_rejoin
    assert output_until_rejoin.count("\ntrain") > 1
    assert_on_policy(tmp_path / "run", 60)
    assert {line["episodes"] for line in read_lines(tmp_path / "run/metrics.jsonl")} == {8}


PARSE_FLAGS = """
import argparse, sys
from sglang.srt.server_args import ServerArgs
parser = argparse.ArgumentParser(allow_abbrev=False)
ServerArgs.add_cli_args(parser)
args = parser.parse_args(sys.argv[1:])
print(args.enable_fp32_lm_head, args.mem_fraction_static, args.base_gpu_id, args.enable_memory_saver, args.enable_lora)
"""


def test_sglangs_own_parser_takes_the_flags_for_a_gpu(sglang_python, tiny, tmp_path):
    settings = ServerSettings(weights="adapter", take_turns=True)
    flags = server_flags(settings, make_policy(tiny()), tmp_path, GpuPlace(2, 64 * GIB, 80 * GIB), 99)
    script = f"import runpy; runpy.run_path({str(SglangBackend.launcher)!r})['adapt_to_cpu']()" + PARSE_FLAGS
    process = subprocess.run([sglang_python, "-P", "-c", script, *flags], capture_output=True, text=True)
    assert process.stdout.splitlines()[-1:] == ["True 0.5 2 True True"], process.stderr
