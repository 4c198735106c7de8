"""What each request does. Its checks run at once, and its work in the worker's queue."""

import asyncio
import functools
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

from agentrl.api import saved
from agentrl.api.backbone import Backbone
from agentrl.api.data import Output
from agentrl.api.policy import LoraPolicy
from agentrl.api.sampler import FixedWeights
from agentrl.api.tinker_server import messages
from agentrl.api.tinker_server.sampling import SamplingWork, prepare_sampling, sample_batch
from agentrl.api.tinker_server.sessions import ClientModel, ClientSampler, SessionRegistry
from agentrl.api.tinker_server.settings import ServeConfig
from agentrl.api.tinker_server.store import WeightsStore
from agentrl.api.tinker_server.worker import ModelWorker, WorkItem
from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.model.lora import Layers
from agentrl.system.files.atomic import remove

QUEUED_BODIES = 8  # the requests in the queue may add up to this many times the largest body
SAMPLERS_IN_MEMORY = 2  # the others wait on disk


class TinkerService:
    """Tinker's operations on one base model. Each takes a request, and returns the JSON of the response.

    Where there is work to queue, the response holds a `request_id`, under which the client fetches the result.
    """

    def __init__(self, backbone: Backbone, config: ServeConfig, store: WeightsStore) -> None:
        self.limits = config.limits
        self.sessions = SessionRegistry(config.limits, self._free_sampler)
        self._backbone = backbone
        self._store = store
        self._load_weights = functools.lru_cache(SAMPLERS_IN_MEMORY)(functools.partial(FixedWeights.load, backbone))

        self._alias = config.alias
        self._accepted_names = (backbone.name, config.model.rstrip("/"), config.alias)
        self._reported_name = backbone.name
        if backbone.name.count("/") == 2:  # clients would take it for a hub model's variant, and cut it
            self._reported_name += "/"

        self.worker = ModelWorker(
            max_items=config.limits.queue,
            max_bytes=QUEUED_BODIES * config.limits.body_bytes,
            max_batch_samples=config.limits.samples,
        )

    def close(self) -> None:
        """Finish the work that is under way, and drop the rest."""
        self.worker.close()

    def capabilities(self) -> Json:
        """The names that the base model answers to, and its context length."""
        names = [self._reported_name]
        if self._alias:
            names.append(self._alias)
        context = self._backbone.bounds.context
        return {"supported_models": [{"model_name": name, "max_context_length": context} for name in names]}

    # Training

    def create_model(self, request: messages.CreateModelRequest) -> Json:
        """Make a new adapter."""
        lora = request.lora_config
        if not 1 <= lora.rank <= self.limits.rank:
            raise InputError(f"the rank must be from 1 to {self.limits.rank}. See --limits.rank.")

        def create(client_model: ClientModel) -> None:
            layers = Layers(lora.train_attn, lora.train_mlp, lora.train_unembed)
            shape = saved.new_shape(lora.rank, saved.DEFAULT_ALPHA, layers)
            client_model.rank = lora.rank
            client_model.policy = LoraPolicy(self._backbone, shape, lora.seed)

        return self._queue_new_model(request, create, result={"type": "create_model"})

    def get_info(self, request: messages.ModelRequest) -> Json:
        """Describe an adapter and its base model."""
        client_model = self.sessions.model(request.model_id)
        client_model.require_policy()
        model_data = {
            "arch": self._backbone.architecture,
            "model_name": self._reported_name,
            "tokenizer_id": self._reported_name,
        }
        return {
            "model_id": request.model_id,
            "model_name": self._reported_name,
            "model_data": model_data,
            "is_lora": True,
            "lora_rank": client_model.rank,
        }

    def unload_model(self, request: messages.ModelRequest) -> Json:
        """Forget an adapter. Work that is already queued for it still runs."""
        model_id = request.model_id
        response = self._queue_on_model(model_id, request.seq_id, lambda _: {"model_id": model_id})
        del self.sessions.get(model_id).models[model_id]
        return response

    def forward(self, request: messages.ForwardRequest, body_bytes: int, backward: bool) -> Json:
        """Compute a batch's loss and log-probs and, with `backward`, add its gradient."""

        def work(policy: LoraPolicy) -> Json:
            # The data is checked here, in the queue: a client whose chunk is refused at once never sends again.
            data = [datum.to_datum() for datum in request.batch.data]
            clip = request.batch.clip_range()
            if backward and not request.forward_only:
                output = policy.forward_backward(data, request.batch.loss_fn, clip=clip)
            else:
                output = policy.forward(data, request.batch.loss_fn, clip=clip)
            return _forward_result(output)

        return self._queue_on_model(request.model_id, request.seq_id, work, body_bytes)

    def optim_step(self, request: messages.OptimStepRequest) -> Json:
        """Take an AdamW step with the accumulated gradient."""
        adam = request.adam_params
        if adam is None:
            raise InputError("only Adam is supported: send adam_params")

        def work(policy: LoraPolicy) -> Json:
            grad_norm = policy.optim_step(
                adam.learning_rate,
                beta1=adam.beta1,
                beta2=adam.beta2,
                eps=adam.eps,
                weight_decay=adam.weight_decay,
                max_grad_norm=adam.grad_clip_norm or None,
            )
            if grad_norm is None:  # the gradient was not finite
                return {"metrics": {"skipped:sum": 1.0}}
            return {"metrics": {"skipped:sum": 0.0, "grad_norm:max": grad_norm}}

        return self._queue_on_model(request.model_id, request.seq_id, work)

    # Saved weights

    def save_weights(self, request: messages.SaveWeightsRequest) -> Json:
        """Save an adapter with its optimizer, so that training can go on from it."""
        path = self._path_to_save(request, "weights")
        folder = self._store.folder_for(path)

        def work(policy: LoraPolicy) -> Json:
            if folder.exists() and not request.overwrite:
                raise InputError(f"{path} exists. Choose another name, or pass overwrite=True.")
            policy.save(folder)
            return {"path": path}

        return self._queue_on_model(request.model_id, request.seq_id, work)

    def save_weights_for_sampler(self, request: messages.SaveWeightsRequest) -> Json:
        """Save an adapter without its optimizer: under a path, or straight into a new sampler."""
        path = self._path_to_save(request, "sampler_weights")
        folder = self._store.folder_for(path)
        if request.path is not None or request.sampling_session_seq_id is None:
            return self._queue_sampler_save(request, folder, result={"path": path})

        session = self.sessions.get(request.model_id)
        sampler_id = f"{session.id}:sample:{request.sampling_session_seq_id}"
        scratch_folder = self._store.new_scratch_folder()
        response = self._queue_sampler_save(request, scratch_folder, result={"sampling_session_id": sampler_id})
        if sampler_id not in session.samplers:  # a request that is sent again has its sampler already
            self.sessions.add_sampler(sampler_id, ClientSampler(scratch_folder))
        return response

    def load_weights(self, request: messages.LoadWeightsRequest) -> Json:
        """Load a saved adapter into the model that the request names, or else into a new one."""
        folder = self._store.saved_folder(request.path)
        result = {"path": request.path}

        def create(client_model: ClientModel) -> None:
            shape = self._backbone.saved_shape(folder)
            policy = LoraPolicy(self._backbone, shape)
            policy.load(folder, request.optimizer)
            client_model.rank = shape.lora.rank
            client_model.policy = policy

        if request.model_id is None:
            return self._queue_new_model(request, create, result)

        def work(policy: LoraPolicy) -> Json:
            policy.load(folder, request.optimizer)
            return result

        return self._queue_on_model(request.model_id, request.seq_id, work)

    def weights_info(self, request: messages.WeightsInfoRequest) -> Json:
        """Describe a saved adapter."""
        shape = self._backbone.saved_shape(self._store.saved_folder(request.tinker_path))
        return {
            "base_model": self._reported_name,
            "is_lora": True,
            "lora_rank": shape.lora.rank,
            "train_attn": shape.layers.attention,
            "train_mlp": shape.layers.mlp,
            "train_unembed": shape.layers.unembed,
        }

    def _path_to_save(self, request: messages.SaveWeightsRequest, kind: str) -> str:
        self.sessions.model(request.model_id)  # an unknown model is refused as such, and not as a bad path
        name = uuid.uuid4().hex if request.path is None else request.path
        return f"tinker://{request.model_id}/{kind}/{name}"

    def _queue_sampler_save(self, request: messages.SaveWeightsRequest, folder: Path, result: Json) -> Json:
        def work(policy: LoraPolicy) -> Json:
            policy.save(folder, optimizer=False)
            return result

        return self._queue_on_model(request.model_id, request.seq_id, work)

    # Sampling

    async def create_sampling_session(self, request: messages.CreateSamplerRequest) -> Json:
        """Make a sampler of saved weights, or of the base model."""
        self._require_our_model(request.base_model)
        session = self.sessions.get(request.session_id)
        sampler_id = f"{session.id}:sample:{request.sampling_session_seq_id}"

        folder = None
        if request.model_path is not None:
            folder = await self._snapshot(request.model_path)
        self.sessions.add_sampler(sampler_id, ClientSampler(folder, request.model_path))
        return {"sampling_session_id": sampler_id}

    def sampler_info(self, sampler_id: str) -> Json:
        """Describe a sampler."""
        sampler = self.sessions.sampler(sampler_id)
        return {"sampler_id": sampler_id, "base_model": self._reported_name, "model_path": sampler.path}

    def sample(self, request: messages.SampleRequest, body_bytes: int) -> Json:
        """Sample replies to a prompt. The queued requests of one sampler run as a batch."""
        request.require_supported()
        if request.num_samples > self.limits.samples:
            raise InputError(f"num_samples is at most {self.limits.samples}. See --limits.samples.")
        work = prepare_sampling(request, self._backbone)

        sampler_id = request.sampling_session_id
        folder = self.sessions.sampler(sampler_id).folder

        def run_batch(batch: Sequence[SamplingWork]) -> list[Json]:
            return sample_batch(self._load_weights(folder), batch)

        item = WorkItem(run_batch, work, body_bytes, batch_key=sampler_id, num_samples=request.num_samples)
        request_id = self.sessions.start_sample_request(sampler_id, request.seq_id, lambda: self.worker.submit(item))
        sequence_ids = [f"{request_id}:{index}" for index in range(request.num_samples)]
        return {"request_id": request_id, "sample_sequence_ids": sequence_ids}

    async def _snapshot(self, path: str) -> Path:
        """Check and copy saved weights. That is done in the queue, where no save can be half way."""

        def work() -> Json:
            self._backbone.saved_shape(self._store.saved_folder(path))  # refuses what is damaged, or another model's
            return {"folder": self._store.snapshot(path)}

        result = await asyncio.wrap_future(self._queue(work))
        if "error" in result:
            raise InputError(result["error"])
        return result["folder"]

    def _free_sampler(self, sampler: ClientSampler) -> None:
        """Delete a sampler's weights, after the queued work that still needs them."""

        def work() -> Json:
            if sampler.folder:
                remove(sampler.folder)
            return {}

        self._queue(work, ignore_limits=True)

    # The queue

    def _queue(self, work: Callable[[], Json], body_bytes: int = 0, ignore_limits: bool = False) -> Future[Json]:
        """Queue work that runs by itself, and not in a batch."""
        item = WorkItem(run_batch=lambda _: [work()], body_bytes=body_bytes)
        return self.worker.submit(item, ignore_limits)

    def _queue_on_model(
        self, model_id: str, seq_id: int | None, work: Callable[[LoraPolicy], Json], body_bytes: int = 0
    ) -> Json:
        """Queue work on a model's policy, once however often the request is sent."""
        client_model = self.sessions.model(model_id)

        def start() -> Future[Json]:
            return self._queue(lambda: work(client_model.require_policy()), body_bytes)

        request_id = self.sessions.start_model_request(model_id, seq_id, start)
        return {"request_id": request_id, "model_id": model_id}

    def _queue_new_model(
        self,
        request: messages.CreateModelRequest | messages.LoadWeightsRequest,
        create: Callable[[ClientModel], None],
        result: Json,
    ) -> Json:
        """Queue the making of a model, once however often the request is sent. Its id can be used at once."""
        self._require_our_model(request.base_model)
        session = self.sessions.get(request.session_id)
        model_id = f"{session.id}:train:{request.model_seq_id}"
        client_model = ClientModel()

        def work() -> Json:
            create(client_model)
            return result | {"model_id": model_id}

        def start() -> Future[Json]:
            self.sessions.require_room_for_model()
            client_model.creation = self._queue(work)
            session.models[model_id] = client_model
            return client_model.creation

        request_id = self.sessions.start_model_request(model_id, "create", start)
        return {"request_id": request_id, "model_id": model_id}

    def _require_our_model(self, name: str | None) -> None:
        if name is not None and name.rstrip("/") not in self._accepted_names:
            raise InputError(
                f"this server has {self._backbone.name}, not {name}. To answer to that name, pass it as --alias."
            )


def _forward_result(output: Output) -> Json:
    """A forward pass's output in the JSON form. A metric's suffix tells the client how to combine chunks."""
    loss_fn_outputs = []
    for logprobs in output.logprobs:
        loss_fn_outputs.append({"logprobs": {"data": logprobs, "dtype": "float32", "shape": [len(logprobs)]}})

    metrics = {"loss:sum": output.loss}
    for name, value in output.metrics.items():
        metrics[f"{name}:sum"] = value
    return {"loss_fn_output_type": "ArrayRecord", "loss_fn_outputs": loss_fn_outputs, "metrics": metrics}
