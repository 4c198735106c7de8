"""A worker of Ray Train, which starts one rank as a child process and watches it.

Ray Train calls us on a side thread. A rank needs the main thread of a process: for signals, for the time limits on
users' code, and for rewards that set an alarm.
"""

import ctypes
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import IO, Any, Literal

import ray
import ray.train
import yaml
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from agentrl.errors import InputError, RunError
from agentrl.model.distributed.ray.job import Job
from agentrl.model.distributed.ray.rank import ADDRESS_VARIABLE, ERROR_FILE_VARIABLE, read_error
from agentrl.model.distributed.ray.relay import POLL_SECONDS, Line, RankExit

PR_SET_PDEATHSIG = 1  # from linux/prctl.h
LAST_OUTPUT_SECONDS = 2.0  # a process that the rank left behind may keep its pipes open for ever


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # the ranks of a node see each other's GPUs, which NCCL needs


class _RanksJoinByThemselves(BackendConfig):
    """In place of `TorchConfig`, which would load torch and make a process group in the workers too."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


def run_workers(relay: Any, count: int, use_gpu: bool, restarts: int) -> str | None:
    """Has Ray Train place the workers, and start them again when one is lost. If it gives up, returns why."""
    resources = {"CPU": 1, "GPU": 1} if use_gpu else {"CPU": 1}
    with tempfile.TemporaryDirectory(prefix="agentrl-ray-") as storage:  # our checkpoints are in the run folder
        trainer = DataParallelTrainer(
            lambda: _run_worker(relay),
            backend_config=_RanksJoinByThemselves(),
            scaling_config=ray.train.ScalingConfig(num_workers=count, use_gpu=use_gpu, resources_per_worker=resources),
            run_config=ray.train.RunConfig(
                name=Path(storage).name,
                storage_path=storage,
                failure_config=ray.train.FailureConfig(max_failures=restarts),
            ),
        )
        try:
            trainer.fit()
        except ray.train.WorkerGroupError as error:
            return f"rank {min(error.worker_failures)} was killed, or its node was lost"
    return None


def _run_worker(relay: Any) -> None:
    rank = ray.train.get_context().get_world_rank()
    if rank == 0:
        ray.get(relay.begin.remote())
    rank_variables = _torchrun_variables()  # the others wait here for the first
    job = ray.get(relay.join.remote(rank))
    if job is None:
        return

    ended = _run_rank(relay, job, rank, rank_variables)
    should_restart = ray.get(relay.leave.remote(ended))
    if should_restart:
        raise RunError(f"rank {rank} was killed")


def _torchrun_variables() -> dict[str, str]:
    """The variables by which torchrun tells a rank its place. All workers must call this."""
    context = ray.train.get_context()
    master = None
    if context.get_world_rank() == 0:
        with socket.create_server(("", 0)) as listener:
            master = (ray.util.get_node_ip_address(), listener.getsockname()[1])
    host, port = broadcast_from_rank_zero(master)
    return {
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
        "RANK": str(context.get_world_rank()),
        "WORLD_SIZE": str(context.get_world_size()),
        "LOCAL_RANK": str(context.get_local_rank()),
        "LOCAL_WORLD_SIZE": str(context.get_local_world_size()),
    }


def _run_rank(relay: Any, job: Job, rank: int, rank_variables: dict[str, str]) -> RankExit:
    if not job.working_folder.is_dir():  # on a node that joined after the nodes were checked
        problem = f"the Ray node {ray.util.get_node_ip_address()} can't see the working folder {job.working_folder}"
        return RankExit(rank, 1, InputError(problem))

    with tempfile.TemporaryDirectory(prefix="agentrl-rank-") as scratch:
        recipe_file = Path(scratch, "recipe.yaml")
        recipe_file.write_text(yaml.safe_dump(job.recipe, sort_keys=False, allow_unicode=True), encoding="utf-8")
        error_file = Path(scratch, "error")

        variables = os.environ | job.variables | rank_variables
        variables[ADDRESS_VARIABLE] = ray.get_runtime_context().gcs_address
        variables[ERROR_FILE_VARIABLE] = str(error_file)
        process = _start([sys.executable, "-u", "-m", "agentrl", "train", f"--config={recipe_file}"], job, variables)
        _watch(process, relay, rank)
        return RankExit(rank, process.returncode, read_error(error_file))


def _start(command: list[str], job: Job, variables: dict[str, str]) -> subprocess.Popen[bytes]:
    prctl = ctypes.CDLL(None).prctl

    def prepare_child() -> None:
        if sys.platform == "linux":  # as the launcher requires
            prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # a rank that outlived its worker would keep the run locked
            signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray's processes block some, and a child inherits that
            signal.signal(signal.SIGHUP, signal.SIG_DFL)  # a node that was started under nohup ignores it

    return subprocess.Popen(
        command,
        cwd=job.working_folder,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,  # so that Ctrl-C comes only once, through the relay
        preexec_fn=prepare_child,
    )


def _watch(process: subprocess.Popen[bytes], relay: Any, rank: int) -> None:
    """Passes the rank's output to the relay, and the relay's signals to the rank, until it ends."""
    lines: queue.SimpleQueue[Line] = queue.SimpleQueue()

    def read(pipe: IO[bytes], stream: Literal["stdout", "stderr"]) -> None:
        for line in pipe:
            lines.put(Line(rank, stream, line.decode(errors="replace")))

    def exchange() -> int:
        return ray.get(relay.exchange.remote([lines.get() for _ in range(lines.qsize())]))

    readers = [
        threading.Thread(target=read, args=(process.stdout, "stdout"), daemon=True),
        threading.Thread(target=read, args=(process.stderr, "stderr"), daemon=True),
    ]
    for reader in readers:
        reader.start()

    last_signal = 0
    while process.poll() is None:
        due_signal = exchange()
        if due_signal and due_signal != last_signal:
            process.send_signal(due_signal)
            last_signal = due_signal
        time.sleep(POLL_SECONDS)

    for reader in readers:
        reader.join(LAST_OUTPUT_SECONDS)
    exchange()
