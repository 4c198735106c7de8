"""Playing the battle environment with set replies."""

from agentrl.training.setup.env_classes import load_environment
from tests.helpers.episodes import ask, make_runner, play
from tests.helpers.files import ROOT

KITE = (ROOT / "datasets/battle_kite.py").read_text()
FOCUS = (ROOT / "datasets/battle_focus.py").read_text()


def code_block(script):
    return f"```python\n{script}\n```"


def battle_task(map_name="3m", **extra):
    return ask("Go.", extra={"map": map_name, **extra})


def battle_runner(tool):
    return make_runner([tool], env=load_environment("battle"), max_new_tokens=2000, max_tokens=4000)


def play_script(tool, script, task=None):
    """The scored episode in which the model's one reply is this script."""
    return play(battle_runner(tool), [code_block(script)], task or battle_task())


def last_attempt(episode):
    return episode.state["attempts"][-1]
