"""What is known of a tool's effects before it is called."""

from dataclasses import dataclass
from enum import Enum

from agentrl.environment import Tool
from agentrl.tools.mcp_servers import McpServer


class Reach(Enum):
    """Where a tool's changes go, if it makes any. Each value ends the sentence "Its changes ..."."""

    EPISODE = "end with the episode"
    PROCESS = "end with the episode's own server process, unless that keeps them in files or a service"
    SHARED = "last, since its server is shared or runs elsewhere"
    DECLARED = "may last, since it declares itself destructive or open to the world"
    OUTSIDE = "last, since it takes no state"


@dataclass(frozen=True)
class LoadedTool(Tool):
    """A tool of --tools."""

    reach: Reach
    read_only: bool | None  # what it declares, if anything
    is_builtin: bool = False


def server_effects(server: McpServer, name: str) -> tuple[Reach, bool | None]:
    """The `reach` and `read_only` of a server's tool."""
    hints = server.hints[name]
    is_risky = hints.get("destructiveHint") or hints.get("openWorldHint")
    if server.is_shared or not server.is_a_process:
        reach = Reach.SHARED
    else:
        reach = Reach.DECLARED if is_risky else Reach.PROCESS
    return reach, hints.get("readOnlyHint", False if hints.get("destructiveHint") else None)
