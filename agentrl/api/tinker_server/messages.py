"""The clients' requests, in their JSON form. Fields that change nothing here, such as metadata, are ignored.

The fields' names are the clients'. A class named ...Request is the whole body of a request, and one named Wire... is a
part of one.
"""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt

from agentrl.api.data import Datum
from agentrl.api.policy import CLIPS
from agentrl.errors import InputError

ShortText = Annotated[str, Field(max_length=4096)]
SequenceNumber = Annotated[int, Field(ge=0, lt=2**63)]

_LOSS_INPUTS = ("target_tokens", "weights", "logprobs", "advantages")
_CLIP_OPTIONS = ("clip_low_threshold", "clip_high_threshold")
_UNSUPPORTED_SAMPLE_OPTIONS = (
    "topk_prompt_logprobs",
    "topk_sample_logprobs",
    "target_prompt_logprobs",
    "prompt_alt_tokens_k",
)


class WireMessage(BaseModel):
    """The base of all messages. By itself, it is any JSON object."""

    model_config = ConfigDict(protected_namespaces=(), allow_inf_nan=False)


class WireChunk(WireMessage):
    """A piece of a prompt. One without tokens is an image or a sound."""

    tokens: list[StrictInt] | None = None


class WireModelInput(WireMessage):
    """A prompt, or the input of a datum."""

    chunks: list[WireChunk]

    def token_ids(self) -> list[int]:
        """The tokens of all chunks, in order."""
        ids = []
        for chunk in self.chunks:
            if chunk.tokens is None:
                raise InputError("only text is supported, not images or sound")
            ids.extend(chunk.tokens)
        return ids


class WireTensor(WireMessage):
    """A tensor, flattened."""

    data: list[Any]  # checked with the datum
    shape: list[int] | None = None


class WireDatum(WireMessage):
    """One sequence, with the inputs of its loss."""

    model_input: WireModelInput
    loss_fn_inputs: dict[ShortText, WireTensor]

    def to_datum(self) -> Datum:
        """The same in the token-level API's terms."""
        for name in self.loss_fn_inputs:
            if name not in _LOSS_INPUTS:
                raise InputError(f"loss_fn_inputs: {name} is not supported. The inputs: {', '.join(_LOSS_INPUTS)}.")

        has_matrix = any(len(tensor.shape or ()) > 1 for tensor in self.loss_fn_inputs.values())
        if "target_tokens" not in self.loss_fn_inputs or has_matrix:
            raise InputError("loss_fn_inputs need target_tokens, and one value for each token: 2-D is not supported")

        columns = {name: tensor.data for name, tensor in self.loss_fn_inputs.items()}
        return Datum(
            tokens=self.model_input.token_ids(),
            targets=columns["target_tokens"],
            weights=columns.get("weights"),
            logprobs=columns.get("logprobs"),
            advantages=columns.get("advantages"),
        )


class WireBatch(WireMessage):
    """The data of a forward pass, and its loss."""

    data: list[WireDatum]
    loss_fn: ShortText
    loss_fn_config: dict[ShortText, float] | None = None

    def clip_range(self) -> tuple[float, float] | None:
        """The low and high bounds of the importance ratio, or None for the loss's own."""
        if not self.loss_fn_config:
            return None
        for name in self.loss_fn_config:
            if name not in _CLIP_OPTIONS or self.loss_fn not in CLIPS:
                raise InputError(f"loss_fn_config: {name} is not supported for {self.loss_fn}")

        default_low, default_high = CLIPS[self.loss_fn]
        low = self.loss_fn_config.get("clip_low_threshold", default_low)
        high = self.loss_fn_config.get("clip_high_threshold", default_high)
        return low, high


class WireAdamParams(WireMessage):
    """The settings of one AdamW step."""

    learning_rate: float = 1e-4
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-12
    weight_decay: float = 0.0
    grad_clip_norm: float = 0.0  # 0 is no clipping


class WireOptimizerConfig(WireMessage):
    """The choice of an optimizer. It is read only to refuse all but AdamW."""

    type: Literal["adamw"] = "adamw"


class WireLoraConfig(WireMessage):
    """The rank of a new adapter, and the layers that it trains."""

    rank: int
    seed: int | None = None
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True


class WireSamplingParams(WireMessage):
    """How replies are sampled."""

    max_tokens: int | None = None
    seed: int | None = None
    stop: ShortText | Annotated[list[ShortText | StrictInt], Field(max_length=256)] | None = None
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0


class SessionRequest(WireMessage):
    """A request that names a session."""

    session_id: ShortText


class CreateModelRequest(SessionRequest):
    """Make a new adapter to train."""

    model_seq_id: SequenceNumber
    base_model: ShortText
    lora_config: WireLoraConfig
    optimizer_config: WireOptimizerConfig | None = None


class CreateSamplerRequest(SessionRequest):
    """Make a sampling client, of saved weights or of the base model."""

    sampling_session_seq_id: SequenceNumber
    base_model: ShortText | None = None
    model_path: ShortText | None = None


class ModelRequest(WireMessage):
    """A request that names a model. One that is sent again has the same `seq_id`."""

    model_id: ShortText
    seq_id: SequenceNumber | None = None


class ForwardRequest(ModelRequest):
    """Compute a batch's loss, with or without its gradient."""

    batch: WireBatch = Field(validation_alias=AliasChoices("forward_backward_input", "forward_input"))
    forward_only: bool = False


class OptimStepRequest(ModelRequest):
    """Apply the accumulated gradient."""

    adam_params: WireAdamParams | None = None


class SaveWeightsRequest(ModelRequest):
    """Save an adapter, for training or for sampling."""

    path: ShortText | None = None  # only the last part of the tinker:// path
    overwrite: bool = False
    sampling_session_seq_id: SequenceNumber | None = None
    kind: Literal["snapshot"] = "snapshot"


class LoadWeightsRequest(WireMessage):
    """Load a saved adapter. Older clients load into a model. Newer ones name a session, and get a new model."""

    path: ShortText
    optimizer: bool
    model_id: ShortText | None = None
    seq_id: SequenceNumber | None = None
    session_id: ShortText = ""
    model_seq_id: SequenceNumber = 0
    base_model: ShortText | None = None
    optimizer_config: WireOptimizerConfig | None = None


class WeightsInfoRequest(WireMessage):
    """Describe a saved adapter."""

    tinker_path: ShortText


class SampleRequest(WireMessage):
    """Sample replies to one prompt, and perhaps score the prompt's own tokens."""

    sampling_session_id: ShortText
    seq_id: SequenceNumber | None = None
    prompt: WireModelInput
    num_samples: int = 1
    sampling_params: WireSamplingParams
    prompt_logprobs: bool | None = None
    prompt_logprobs_last_n: Annotated[int, Field(ge=1)] | None = None

    # These are read only to be refused.
    topk_prompt_logprobs: Any = None
    topk_sample_logprobs: Any = None
    target_prompt_logprobs: Any = None
    prompt_alt_tokens_k: Any = None

    def require_supported(self) -> None:
        """Refuse the options that would otherwise be ignored without a word."""
        for name in _UNSUPPORTED_SAMPLE_OPTIONS:
            if getattr(self, name):
                raise InputError(f"{name} is not supported")


class RetrieveFutureRequest(WireMessage):
    """Ask for the result of queued work."""

    request_id: ShortText
