"""Real ranks on a CPU, started by torchrun."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

from agentrl.cli import main
from agentrl.model.distributed.state import read_state
from agentrl.runs.episodes import read_episodes
from tests.helpers.agents import agent_flags
from tests.helpers.files import read_lines, write_rows
from tests.helpers.launching import run_on, sample_by_gumbel, torchrun
from tests.helpers.processes import alive, wait_until
from tests.helpers.runs import SLOW_ENV, record, toy_flags

FSDP = "--parallel.mode=fsdp"
OFFLOAD = [f"--compute.offload={part}" for part in ("optimizer", "reference")]
# With these, Adam's first moment is the gradient of the last update, and steps are proportional to gradients.
CASES = {
    "uneven": "--batch=3 --warm_start.steps=1 --loss.beta=0.1 --compute.micro_batch_tokens=90",
    "one_group": "--batch=1 --lora.rank=0 --loss.average=episodes --compute.activation_checkpointing=true",
    "ppo": "--config=ppo --batch=3 --loss.beta=0.1 --loss.kl=reward --loss.entropy=0.01 --optim.minibatch=2",
    "critic": "--config=ppo --batch=3 --critic.model=policy --compute.micro_batch_tokens=60",
    "dpo": "--config=dpo --batch=3 --data={pairs} --eval.data={pairs} --compute.micro_batch_tokens=1",
    "sft": "--config=sft --batch=1 --model={convolution}",
    "distill": "--batch=3 --teacher.model={moe} --optim.minibatch=2",
    "auto": "--batch=3 --optim.lr=auto --optim.target_kl=0.01 --warm_start.steps=1 --curriculum.search=2",
    "auto_full": "--batch=3 --optim.lr=auto --optim.target_kl=0.01 --lora.rank=0 --curriculum.hint=Psst.",
    "moe": "--config=dapo --batch=3 --model={moe} --lora.rank=0 --rollout.staleness=1",
}


def base_flags(folder, model):
    flags = [flag for flag in toy_flags(folder, model, 2) if not flag.startswith("--out")]
    (folder / "toy.py").write_text(SLOW_ENV.replace(" + random.random() / 100", ""))
    return [
        *flags,
        "--template=chatml",
        "--optim.beta1=0",
        "--optim.max_grad_norm=1e9",
        "--optim.lr=1e-5",
        "--warm_start.lr=1e-5",
        "--rollout.temperature=0.3",
        "--rollout.max_new_tokens=12",
        "--eval.limit=3",
    ]


@pytest.fixture(scope="module")
def runs(tiny, terse, tmp_path_factory):
    """Each case in one process, on two DDP ranks and on two FSDP ranks."""
    folder = tmp_path_factory.mktemp("ranks")
    pairs = write_rows(
        folder / "pairs.jsonl", [{"prompt": f"Say {i}", "chosen": "1" * i, "rejected": "no"} for i in range(5)]
    )
    base, commands = base_flags(folder, tiny()), []
    for name, more in CASES.items():
        flags = [*base, *more.format(pairs=pairs, moe=tiny("moe"), convolution=tiny("convolution")).split()]
        run_here([*flags, f"--out={folder}/{name}-one"])
        commands += [
            [*flags, *OFFLOAD, f"--out={folder}/{name}-ddp"],
            [*flags, *OFFLOAD, FSDP, f"--out={folder}/{name}-fsdp"],
        ]
    half = [*base, "--compute.precision=bf16", "--compute.offload=parameters", FSDP, f"--out={folder}/half"]
    idle = [*base, "--compute.precision=fp16", "--batch=1"]
    run_here([*idle, f"--out={folder}/idle-one"])
    (folder / "agent").mkdir()
    commands.append([*agent_flags(folder / "agent", terse), "--eval.every=1", FSDP])
    run_on(2, [*commands, half, [*idle, f"--out={folder}/idle"]])
    return folder


def run_here(flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("agentrl.cli.process.prepare_process", lambda: None)
        patch.setattr("agentrl.engines.local.sampling._inverse_transform_sample", sample_by_gumbel)
        assert main(flags) == 0


def state_of(run, like):
    """The last checkpoint's, whole. `like` is a run of one process."""
    known = load_file(max(like.glob("checkpoints/0*")) / "trainer/state.safetensors")
    shapes = {key.removeprefix("adam/exp_avg/"): value for key, value in known.items() if "/exp_avg/" in key}
    state = read_state(max(run.glob("checkpoints/0*")) / "trainer", shapes)
    # Among the guard's scores, NaN stands for an unknown success.
    return state | {key: value.nan_to_num(-1) for key, value in state.items() if key.startswith("guard/")}


def assert_alike(run, one):
    files = sorted(path.name for path in one.glob("episodes/*"))
    ids = [[[e.ids for e in read_episodes(r / "episodes" / name)] for name in files] for r in (run, one)]
    assert ids[0] == ids[1]
    for ours, theirs in zip(read_lines(run / "metrics.jsonl"), read_lines(one / "metrics.jsonl"), strict=True):
        varying = {key: theirs[key] for key in theirs if key.startswith(("seconds", "tokens_computed"))}
        assert ours | varying == {
            k: pytest.approx(v, abs=2e-4, rel=1e-3) if isinstance(v, float) else v for k, v in theirs.items()
        }
    ours, theirs = state_of(run, one), state_of(one, one)
    assert max(value.abs().max() for key, value in theirs.items() if "/exp_avg/" in key) > 1e-3
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("mode", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", CASES)
def test_two_ranks_give_the_episodes_metrics_and_gradients_of_one_process(runs, name, mode):
    assert_alike(runs / f"{name}-{mode}", runs / f"{name}-one")
    assert len(list(runs.glob(f"{name}-{mode}/checkpoints/000002/trainer/shards/*.safetensors"))) == 2 * (
        mode == "fsdp"
    )


def test_fsdp_in_half_precision_stays_on_policy(runs):
    lines = [line for line in read_lines(runs / "half/metrics.jsonl") if line["phase"] == "train"]
    assert [(line["grad_norm"] > 0, line["logprob_gap_mean"] < 0.1) for line in lines] == [(True, True)] * 2


def test_a_rank_with_nothing_to_train_keeps_the_loss_scale_of_the_others(runs):
    assert_alike(runs / "idle", runs / "idle-one")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("flags", [OFFLOAD, [FSDP], [FSDP, *OFFLOAD, "--compute.offload=parameters"]], ids=str)
def test_cuda_fsdp_and_offloading_change_no_gradient(tiny, tmp_path, flags):
    base = [*base_flags(tmp_path, tiny()), "--compute.device=cuda", "--compute.precision=fp32", "--loss.beta=0.1"]
    run_here([*base, f"--out={tmp_path}/one"])
    run_here([*base, *flags, f"--out={tmp_path}/other"])
    assert_alike(tmp_path / "other", tmp_path / "one")


def test_checkpoints_resume_on_another_number_of_ranks(runs, tmp_path):
    def again(name, source, *flags):
        shutil.copytree(runs / f"{name}-{source}", out := tmp_path / f"{name}-{source}{len(flags)}")
        return ["train", "--resume", "--steps=3", f"--out={out}", *flags]

    names = ("uneven", "one_group", "critic", "auto_full")
    for name in names:
        for command in (again(name, "one"), again(name, "ddp"), again(name, "fsdp", "--parallel.mode=ddp")):
            run_here(command)
    run_on(
        3,
        [
            c
            for n in names
            for c in (again(n, "one", FSDP), again(n, "fsdp"), again(n, "one", "--debug", "--show_sample=true"))
        ],
    )
    for name in names:
        for other in ("ddp0", "fsdp1", "one1", "fsdp0", "one2"):
            assert_alike(tmp_path / f"{name}-{other}", tmp_path / f"{name}-one0")
    plain, single = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"one_group-{r}/model") for r in ("fsdp0", "one0")
    )
    torch.testing.assert_close(plain.state_dict(), single.state_dict(), atol=3e-5, rtol=0)


def steps_of(run):
    path = run / "metrics.jsonl"
    return path.read_text().count('"train"') if path.exists() else 0


def test_a_signal_to_one_rank_makes_all_save_and_an_error_is_said_without_a_traceback(tiny, tmp_path):
    flags = [*toy_flags(tmp_path, tiny(), 5000), FSDP, "--checkpoint.every=0"]
    with subprocess.Popen(torchrun(2, "-m", "agentrl", *flags), stderr=subprocess.PIPE, text=True) as job:
        try:
            wait_until(lambda: steps_of(tmp_path / "run") > 1, 900)
            psutil.Process(job.pid).children()[1].terminate()
            err = job.communicate(timeout=300)[1]
        finally:
            job.terminate()
    assert [int(path.name) for path in tmp_path.glob("run/checkpoints/*")] == [steps_of(tmp_path / "run")], err
    done = subprocess.run(torchrun(2, "-m", "agentrl", *flags), capture_output=True, text=True, timeout=900)
    assert "already exists" in done.stderr, done.stderr
    assert "agentrl/cli" not in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--loss.advantage={}/mine.py:twice", "the advantage function failed"),
        ("--curriculum.retire=1 --curriculum.solved_reward=-1", "every task is solved"),
    ],
)
def test_after_an_error_of_all_ranks_the_steps_so_far_are_saved(tiny, tmp_path, flags, message):
    source = "left = [1, 1]\ndef twice(groups):\n    left.pop()\n    return [range(len(group)) for group in groups]\n"
    (tmp_path / "mine.py").write_text(source)
    flags = [*toy_flags(tmp_path, tiny(), 9), FSDP, "--checkpoint.every=0", *flags.format(tmp_path).split()]
    done = subprocess.run(torchrun(2, "-m", "agentrl", *flags), capture_output=True, text=True, timeout=900)
    assert done.returncode == 1, done.stderr
    assert message in done.stderr, done.stderr
    assert "add --resume" in done.stderr, done.stderr
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["000002"]


@pytest.fixture
def hosts():
    """Two network namespaces, joined by a cable and by nothing else."""
    names = [f"agentrl{os.getpid()}{side}" for side in "ab"]

    def ip(line):
        return subprocess.run(["ip", *line.split()], capture_output=True).returncode == 0

    with contextlib.ExitStack() as stack:
        for name in names:
            if not shutil.which("ip") or not ip(f"netns add {name}"):
                pytest.skip("needs iproute2 and the right to make network namespaces")
            stack.callback(ip, f"netns del {name}")
        assert ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, 1):
            assert all(
                ip(f"-n {name} {line}")
                for line in (f"addr add 10.99.0.{number}/24 dev wire", "link set wire up", "link set lo up")
            )
        yield names


def test_two_hosts_train_together_and_resume_after_one_is_killed(hosts, tiny, tmp_path):
    flags = [flag for flag in toy_flags(tmp_path, tiny(), 20) if not flag.startswith("--out")]
    flags += [FSDP, "--checkpoint.every=3", "--eval.every=0", "--resume"]
    # The lead is stuck in an episode when the other rank dies, so only the pulse can tell it.
    stall = tmp_path / "stall"
    stuck = f"import os, time\n        while os.path.exists({str(stall)!r}): time.sleep(0.1)\n        return Step"
    (env := tmp_path / "toy.py").write_text(env.read_text().replace("return Step", stuck))

    @contextlib.contextmanager
    def started(out):
        launch = "-m torch.distributed.run --nnodes=2 --nproc-per-node=1 --master-addr=10.99.0.1 --node-rank"
        with contextlib.ExitStack() as stack:
            jobs = []
            for rank, name in enumerate(hosts):
                command = ["ip", "netns", "exec", name, sys.executable, *launch.split(), str(rank), "-m", "agentrl"]
                environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
                job = subprocess.Popen(
                    [*command, *flags, f"--out={out}"], stderr=subprocess.PIPE, text=True, env=environment
                )
                jobs.append(stack.enter_context(job))
                stack.callback(job.terminate)
            yield jobs

    with started(run := tmp_path / "run") as jobs:
        wait_until(lambda: steps_of(run) > 4, 900)
        stall.touch()
        ranks = [psutil.Process(job.pid).children()[0] for job in jobs]
        wait_until(lambda: ranks[0].cpu_percent(0.5) < 5)
        ranks[1].send_signal(signal.SIGKILL)
        wait_until(lambda: not alive(ranks[0].pid))
        err = jobs[0].communicate(timeout=300)[1]
    assert jobs[0].returncode != 0, err
    assert "another rank was killed" in err, err
    assert "--resume" in err, err
    stall.unlink()
    for out in (run, tmp_path / "unbroken"):
        with started(out) as jobs:
            errors = [job.communicate(timeout=900)[1] for job in jobs]
            assert [job.returncode for job in jobs] == [0, 0], "".join(errors)
    assert record(run) == record(tmp_path / "unbroken")


def test_agents_play_on_every_rank_and_the_best_model_is_whole(runs):
    run = runs / "agent/run"
    steps = [line for line in read_lines(run / "metrics.jsonl") if line["phase"] == "train"]

    assert [(line["episodes"], line["branches"]) for line in steps] == [(12, 3)] * 2
    assert all(line["logprob_gap"] < 1e-3 and line["grad_norm"] > 0 for line in steps)
    assert (
        load_file(run / "best/adapter_model.safetensors").keys()
        == load_file(run / "model/adapter_model.safetensors").keys()
    )
