"""The `model` term: a reward model's opinion of the answer to an open-ended task."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from agentrl.chat.codec import Codec
from agentrl.chat.loading import load_pretrained, split_revision
from agentrl.config.settings import RewardSettings
from agentrl.episode import Episode, Json, StopReason
from agentrl.errors import Failure, InputError, RunError, brief
from agentrl.model.context import rope_threshold
from agentrl.model.loading import restore_computed_buffers
from agentrl.model.support import has_own_code
from agentrl.rollout.rewards import internlm2
from agentrl.rollout.rewards.functions import FunctionTerm, Grade
from agentrl.rollout.rewards.scorer import MODEL_TERM
from agentrl.rollout.rewards.terms import is_open_ended

MAX_SCORE = 5.0  # scores are clipped to this, either way
DEFAULT_MAX_TOKENS = 4096  # for a model whose config gives no limit


class RewardModel:
    """A sequence classifier as a reward term. Call it with episodes to get their scores.

    With `offload`, the model waits on the CPU and is on `device` only while it scores.
    """

    name = MODEL_TERM
    may_have_parts = False

    def __init__(
        self, settings: RewardSettings, device: torch.device, dtype: torch.dtype, offload: bool = False
    ) -> None:
        self._skip_unfinished = settings.skip_unfinished
        self._device = device
        self._idle_device = torch.device("cpu") if offload else device

        with explain_reward_load_errors(settings.model):
            model, self._tokenizer = _load(str(settings.model), settings.trust_remote_code, dtype)
        config = model.config
        self._model = model.eval().to(self._idle_device)

        # InternLM2's reward models give their score at this token, which follows the conversation.
        self._reward_token_id: int | None = getattr(config, "reward_token_id", None)

        self._tokenizer.truncation_side = "left"  # the reply comes last, and must survive
        self._tokenizer.padding_side = "right"
        max_positions = rope_threshold(config) or getattr(config, "max_position_embeddings", DEFAULT_MAX_TOKENS)
        self._max_tokens = min(self._tokenizer.model_max_length, max_positions)

        # A decoder finds a row's last token by the pad id. Unless it and its tokenizer agree on one, rows go singly.
        pad_id = self._tokenizer.pad_token_id
        can_pad = pad_id is not None and pad_id == getattr(config, "pad_token_id", None)
        self._batch_size = settings.batch if can_pad else 1

    async def grade(self, episodes: Sequence[Episode]) -> list[Grade | Failure]:
        """It may apply to few episodes. If it is broken, dropping those would train on all but the best."""
        grades = await FunctionTerm(self.name, self, timeout=None).grade(episodes)
        failures = [grade for grade in grades if isinstance(grade, Failure)]
        if len(failures) > 1 and not any(grade.parts for grade in grades if isinstance(grade, Grade)):
            raise RunError(f"the reward model failed twice on every episode that it was to score: {failures[0].reason}")
        return grades

    def __call__(self, episodes: Sequence[Episode]) -> list[float | None]:
        """Each episode's score, or None where the term does not apply."""
        scores: list[float | None] = [None] * len(episodes)
        indices = [index for index, episode in enumerate(episodes) if self._applies_to(episode)]
        if not indices:
            return scores

        self._model.to(self._device)
        try:
            for start in range(0, len(indices), self._batch_size):
                batch = indices[start : start + self._batch_size]
                batch_scores = self._score([episodes[index] for index in batch])
                for index, score in zip(batch, batch_scores, strict=True):
                    scores[index] = score
        finally:
            self._model.to(self._idle_device)
        return scores

    def _applies_to(self, episode: Episode) -> bool:
        if self._skip_unfinished and episode.stop is not StopReason.DONE:
            return False
        return is_open_ended(episode.task)

    @torch.no_grad()
    def _score(self, episodes: Sequence[Episode]) -> list[float]:
        inputs = self._encode(episodes).to(self._device)
        logits = self._model(**inputs).logits.float().view(len(episodes), -1)  # [episodes, labels]
        scores = logits[:, -1]
        if logits.shape[1] > 1:
            # With several labels, the score is the log-odds of the last, which by custom is the good one.
            scores = scores - logits[:, :-1].logsumexp(-1)

        scores = scores.cpu()
        if not scores.isfinite().all():
            raise ValueError("the reward model gave a score that is not finite")
        return scores.clamp(-MAX_SCORE, MAX_SCORE).tolist()

    def _encode(self, episodes: Sequence[Episode]) -> Any:
        """The model's inputs, [episodes, tokens]: conversations if it has a chat template, or else pairs of texts."""
        if self._tokenizer.chat_template:
            codec = Codec(self._tokenizer)
            rows = [self._encode_chat(episode, codec) for episode in episodes]
        else:
            rows = [self._encode_pair(episode) for episode in episodes]
        return self._tokenizer.pad(rows, padding=len(rows) > 1, return_tensors="pt")

    def _encode_chat(self, episode: Episode, codec: Codec) -> dict[str, list[int]]:
        messages = [*episode.task.messages, {"role": "assistant", "content": episode.answer}]
        escaped = codec.escape(messages)  # so that a reply can't forge the turns around it
        text = self._tokenizer.apply_chat_template(escaped, tokenize=False)
        ids = codec.encode(text, start=True)
        if self._reward_token_id is not None and ids[-1] != self._reward_token_id:
            ids += (self._reward_token_id,)
        return {"input_ids": list(ids[-self._max_tokens :])}

    def _encode_pair(self, episode: Episode) -> dict[str, list[int]]:
        """The prompt and the reply. The prompt is cut first, and the reply only if it is too long by itself."""
        encode = functools.partial(self._tokenizer, split_special_tokens=True)
        reply_ids = encode([""], [episode.answer])["input_ids"][0]
        if len(reply_ids) < self._max_tokens:
            prompt = "\n".join(message["content"] for message in episode.task.messages)
            truncation = "only_first"
        else:
            prompt = ""
            truncation = "only_second"

        encoded = encode([prompt], [episode.answer], truncation=truncation, max_length=self._max_tokens)
        return {name: rows[0] for name, rows in encoded.items()}


def check_reward_model(name: str, trust_remote_code: bool) -> None:
    """Raises InputError if the model can't be found, or needs code that is not trusted. It reads no weights."""
    with explain_reward_load_errors(name):
        if not internlm2.is_internlm2_reward(_stored_config(name)):
            load_pretrained(transformers.AutoConfig, name, trust_remote_code=trust_remote_code)


@contextlib.contextmanager
def explain_reward_load_errors(name: str | None) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a model's own code can fail in any way
        if "trust_remote_code" in str(error):
            raise InputError(
                f"reward.model: {name} has its own Python code. To run it, pass --reward.trust_remote_code true."
            ) from None
        raise InputError(f"reward.model: cannot load {name}. {brief(error)}") from error


def _stored_config(name: str) -> Json:
    """The content of its config.json. No code of the model's runs."""
    repository, revision = split_revision(name)
    return transformers.PreTrainedConfig.get_config_dict(repository, revision=revision)[0]


def _load(name: str, trust: bool, dtype: torch.dtype) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    stored_config = _stored_config(name)
    if internlm2.is_internlm2_reward(stored_config):
        return internlm2.load(name, stored_config, dtype)

    config = load_pretrained(transformers.AutoConfig, name, trust_remote_code=trust)
    model, loading_info = load_pretrained(
        _auto_class(config, trust), name, dtype=dtype, trust_remote_code=trust, output_loading_info=True
    )
    untrained = loading_info["missing_keys"]
    if untrained:
        raise InputError(f"reward.model: {name} has no trained {min(untrained)}, so it can't score")
    if has_own_code(config):
        restore_computed_buffers(model)
    return model, load_pretrained(transformers.AutoTokenizer, name, trust_remote_code=trust)


def _auto_class(config: Any, trust_remote_code: bool) -> Any:
    """The transformers class that loads the model. One with its own code may offer only `AutoModel`."""
    custom_classes = getattr(config, "auto_map", {}) if trust_remote_code else {}
    if "AutoModel" in custom_classes and "AutoModelForSequenceClassification" not in custom_classes:
        return transformers.AutoModel
    return transformers.AutoModelForSequenceClassification
