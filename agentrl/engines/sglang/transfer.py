"""Has an SGLang server load the whole model, or an adapter, from a folder."""

from agentrl.engines.remote.client import HttpClient
from agentrl.engines.remote.transfers import AdapterTransfer, DiskTransfer, with_requirement
from agentrl.engines.sglang.flags import check_adapter
from agentrl.errors import RunError
from agentrl.model.policy import Policy


class SglangDiskTransfer(DiskTransfer):
    def deliver(self, client: HttpClient) -> None:
        body = {"model_path": str(self.folder), "weight_version": self.label, "flush_cache": True}
        try:
            client.request_with_retries("/update_weights_from_disk", body, admin=True)
        except RunError as error:
            raise with_requirement(error, client, f"be able to read {self.folder}") from None


class SglangAdapterTransfer(AdapterTransfer):
    def stage(self, policy: Policy, label: str) -> None:
        check_adapter(policy)
        super().stage(policy, label)
