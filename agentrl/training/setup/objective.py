"""Checks of the objective's settings that need files, but no weights."""

import logging

from agentrl.chat.loading import check_model_path, load_tokenizer
from agentrl.chat.vocabulary import vocabulary_difference
from agentrl.config.config import Config
from agentrl.errors import InputError
from agentrl.system.files.modules import load_function, names_function

log = logging.getLogger(__name__)


def check_objective(config: Config) -> None:
    """Refuses a loss, advantage function or critic that can't be loaded. Warns of settings that would learn nothing."""
    loss = config.loss
    if names_function(loss.name):
        load_function(loss.name, "loss.name")
    if loss.advantage and names_function(loss.advantage):
        load_function(loss.advantage, "loss.advantage")
    if loss.has_critic and config.critic.model and config.critic.model != "policy":
        _check_critic_model(config.critic.model, config.model, config.trust_remote_code)

    compares_within_groups = config.advantage == "group" and not loss.offline
    if compares_within_groups and config.group == 1 and config.steps:
        if not config.teacher.model:
            log.warning("With --group 1 every advantage is 0, so RL has nothing to learn from.")
        elif config.teacher.reward_weight != 0:
            log.warning("With --group 1 the reward's advantage is 0, so only the teacher is learned from.")
    if config.teacher.model and config.rollout.temperature != 1:
        log.warning(
            "The policy at temperature %g will learn to match the teacher at temperature 1. To match it at every "
            "temperature, pass --rollout.temperature 1.",
            config.rollout.temperature,
        )
    if loss.has_critic and 0 < config.steps <= config.critic.warmup:
        log.warning("Every step is within critic.warmup, so the policy will not change.")


def _check_critic_model(critic: str, policy: str, trust_remote_code: bool) -> None:
    try:
        check_model_path(critic)
        theirs = load_tokenizer(critic, trust_remote_code)
    except InputError as error:
        raise InputError(f"critic.{error}") from None
    difference = vocabulary_difference(load_tokenizer(policy, trust_remote_code), theirs)
    if difference:
        raise InputError(
            f"critic.model: {critic} reads the policy's tokens, so it must have the same tokenizer, but {difference}"
        )
