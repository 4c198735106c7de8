"""A task with a known call and answer, and reward models."""

import torch

from agentrl import Call
from agentrl.config.settings import RewardSettings
from agentrl.rollout.rewards.model import RewardModel
from tests.helpers.episodes import call

GOLD = {"calls": (Call("calculate_math", {"expression": "6 * 7"}),), "answers": ("42",)}  # the task's fields
RIGHT_CALL = call("calculate_math", expression="6 * 7")  # as the model writes it


def reward_model(name, offload=False, **settings):
    return RewardModel(RewardSettings(model=str(name), **settings), torch.device("cpu"), torch.float32, offload)
