"""Hands a run to Ray. Each worker then starts `agentrl train` as one rank, with the same settings but Ray's."""

import asyncio
import contextlib
import dataclasses
import os
import sys
import tempfile
from pathlib import Path

import yaml

from agentrl.config.config import Config
from agentrl.errors import InputError, RunError
from agentrl.model.distributed import interrupts
from agentrl.model.distributed.ray import cluster
from agentrl.model.distributed.ray.job import Job, Resources, portable_variables
from agentrl.model.distributed.ray.rank import ERROR_FILE_VARIABLE, read_error
from agentrl.runs.folder import RunFolder, default_path
from agentrl.runs.inputs import digests, with_full_paths
from agentrl.training.setup.checks.ray import check_ray
from agentrl.training.setup.checks.result import require


def train_on_ray(config: Config) -> None:
    """Starts or resumes the run on Ray's workers, and shows its output until it ends."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise InputError("parallel.launcher: Ray starts the ranks itself. Run agentrl train without torchrun.")
    if ":" in config.compute.device:
        raise InputError("compute.device: Ray chooses each rank's device, so give no number.")
    _refuse_objects(config)
    require(check_ray(config.parallel))
    parallel = config.parallel
    needs = _resources(config)
    variables = portable_variables()

    with contextlib.ExitStack() as stack:
        # A folder that is taken is refused here. Otherwise a restart, which resumes, could go on with another's run.
        with contextlib.closing(RunFolder(config)) as folder:
            stack.enter_context(cluster.open_cluster(parallel.address, needs.cpus))
            device = config.compute.device
            use_gpu = cluster.has_gpus() if device == "auto" else device.startswith("cuda")
            cluster.check_resources(needs, use_gpu, is_local=parallel.address is None)
            if parallel.address:
                _check_nodes(with_full_paths(config), folder.path.resolve(), use_gpu)

        from agentrl.model.distributed.ray.launcher import run_ranks  # only now that Ray is set up may it be imported

        job = Job(_settings_of_ranks(config, folder.path).as_recipe(), Path.cwd(), variables)
        run_ranks(job, needs.workers, use_gpu, parallel.restarts)


def train_on_ray_apart(config: Config) -> Path:
    """`train_on_ray` as a command, since Ray would leave threads and signal handlers in the caller's process."""
    _refuse_objects(config)
    folder = Path(config.out).expanduser() if config.out else default_path()
    with tempfile.TemporaryDirectory(prefix="agentrl-") as scratch:
        recipe, error_file = Path(scratch, "recipe.yaml"), Path(scratch, "error")
        recipe.write_text(yaml.safe_dump(dataclasses.replace(config, out=str(folder)).as_recipe()), encoding="utf-8")
        status = interrupts.run(_run_command(recipe, error_file))
        if status:
            raise read_error(error_file) or RunError(f"the run on Ray ended with status {status}")
    return folder


async def _run_command(recipe: Path, error_file: Path) -> int:
    command = [sys.executable, "-m", "agentrl", "train", f"--config={recipe}"]
    variables = os.environ | {ERROR_FILE_VARIABLE: str(error_file)}
    # In a session of its own, so that it gets one signal, which is ours, and saves.
    process = await asyncio.create_subprocess_exec(*command, env=variables, start_new_session=True)
    try:
        return await process.wait()
    finally:
        if process.returncode is None:
            process.terminate()
            await process.wait()


def _refuse_objects(config: Config) -> None:
    for given in config.objects():
        raise InputError(
            f"parallel.launcher: Ray starts the ranks in other processes, which {given.name} can't reach. Put it in a "
            "file and name that, or start your script with torchrun."
        )


def _resources(config: Config) -> Resources:
    workers = config.parallel.workers
    assert workers
    if not config.servers or not config.servers.can_be_actors:
        return Resources(workers)
    from agentrl.engines.backends import backend_of

    return Resources(workers, config.servers.servers or 1, backend_of(config).gpus_per_server())


def _check_nodes(config: Config, run_folder: Path, use_gpu: bool) -> None:
    """`config` must come from `with_full_paths`, where a model that is a folder has an absolute path."""
    models = [config.model, config.reward.model, config.critic.model]
    if not config.teacher.url:
        models.append(config.teacher.model)
    folders = [Path(model) for model in models if model and Path(model).is_absolute() and Path(model).is_dir()]
    cluster.check_nodes(run_folder, [Path.cwd(), *folders], digests(config), use_gpu)


def _settings_of_ranks(config: Config, run_folder: Path) -> Config:
    """The run stores these. Like torchrun's flags, Ray's are left out, so that it resumes under any launcher."""
    return dataclasses.replace(config, out=str(run_folder), parallel=config.parallel.without_launcher())
