"""No environment that needs another package, or the sandbox, pays a policy that ignores the task."""

import pytest

from tests.helpers.episodes import ask, fixed_earnings, paid_tasks
from tests.helpers.other_envs import require_package


@pytest.mark.parametrize(
    ("package", "flags"),
    [
        ("reasoning_gym", ["--env=reasoning"]),
        ("textarena", ["--env=text_game"]),
        ("bfcl_eval", ["--env=bfcl"]),
        ("jaxmarl", ["--env=battle"]),
    ],
)
def test_an_environment_pays_none(package, flags):
    require_package(package)
    assert paid_tasks(fixed_earnings(*flags, count=4)) == {}


def test_python_pays_none():
    tasks = [ask("Ann has 3 pens and buys 4. How many has she?", answers=("7",))]
    assert paid_tasks(fixed_earnings("--env=gsm8k_python", tasks=tasks)) == {}
