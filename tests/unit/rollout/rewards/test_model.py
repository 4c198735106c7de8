"""Loading a reward model. The tests that need a real model or template are among the integration tests."""

import pytest

from agentrl.errors import InputError
from tests.helpers.rewards import reward_model


def test_a_model_without_a_trained_score_head_is_refused(tiny):
    with pytest.raises(InputError, match=r"no trained score\.weight"):
        reward_model(tiny())
