"""Battle scripts: the model writes a script that commands units, and a simulator scores it by its win rate.

envs/battle.py is the environment. It calls the tool in referee.py, whose workers run smax.py or command.py.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from agentrl.apps.battle.settings import BattleSettings, check_settings
from agentrl.apps.battle.viewer import VIEWER
from agentrl.config.applications import Application
from agentrl.environment import Tool

if TYPE_CHECKING:
    from agentrl.tools.sandbox.box import Sandbox


def _open_tool(settings: BattleSettings, get_sandbox: Callable[[], "Sandbox"]) -> AbstractContextManager[Tool]:
    from agentrl.apps.battle.referee import open_battle  # late, because every command imports this package

    return open_battle(settings, get_sandbox)


APPLICATION = Application(
    settings=BattleSettings,
    open_tool=_open_tool,
    check_settings=check_settings,
    harmless_on_resume=("workers",),
    viewer=VIEWER,
)
