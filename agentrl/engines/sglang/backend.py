"""SGLang as a `Backend`. That class says what each method does."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from agentrl.engines.remote.backend import Backend, GpuPlace
from agentrl.engines.remote.client import HttpClient
from agentrl.engines.remote.installs import cpu_environment, gpu_install_command
from agentrl.engines.remote.protocol import WeightTransfer
from agentrl.engines.sglang.api import INFO_SECONDS, SGLANG, SglangApi, router_workers
from agentrl.engines.sglang.flags import server_flags

if TYPE_CHECKING:
    import torch

    from agentrl.model.policy import Policy

CPU_INSTALLER = Path(__file__).with_name("install_cpu.sh")
CUDA_KERNELS = "sglang-kernel"  # the environment for a CPU lacks this package


class SglangBackend(Backend):
    kind = SGLANG
    version = "0.5.23"
    torch_version = "2.14.1"
    launcher = Path(__file__).with_name("launch.py")
    broadcasts_on_cpu = True

    def api(self, client: HttpClient) -> SglangApi:
        return SglangApi(client)

    def servers_at(self, client: HttpClient) -> list[str]:
        """A router is replaced by its workers, since each needs the weights, and a group must keep to one."""
        workers = router_workers(client)
        if workers:
            return workers
        client.request_with_retries("/model_info", timeout=min(self.settings.timeout, INFO_SECONDS))
        return [client.url]

    def server_flags(self, policy: "Policy", model_path: Path, gpu: GpuPlace | None, max_tokens: int) -> list[str]:
        return server_flags(self.settings, policy, model_path, gpu, max_tokens)

    def address_flags(self, port: int, spare_port: int) -> list[str]:
        return ["--host", "127.0.0.1", "--port", str(port), "--nccl-port", str(spare_port)]

    def transfer(self, folder: Path, device: "torch.device") -> WeightTransfer:
        from agentrl.engines.sglang.broadcast import BroadcastTransfer
        from agentrl.engines.sglang.transfer import SglangAdapterTransfer, SglangDiskTransfer

        if self.settings.weights == "disk":
            return SglangDiskTransfer(folder)
        if self.settings.weights == "adapter":
            return SglangAdapterTransfer(folder)
        return BroadcastTransfer(device, self.settings.timeout)

    def install_commands(self) -> dict[str, str]:
        return {
            "GPU": gpu_install_command("sglang", self.version),
            "CPU": shlex.join(["bash", str(CPU_INSTALLER), cpu_environment("sglang")]),
        }

    def lack(self, packages: dict[str, str], on_cuda: bool) -> str | None:
        return "has no CUDA kernels" if on_cuda and CUDA_KERNELS not in packages else None
