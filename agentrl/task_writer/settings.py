"""The settings of agentrl tasks."""

from dataclasses import dataclass, field

from agentrl.config.config import Config, check_values
from agentrl.config.llms import ApiSettings, check_api_settings
from agentrl.config.settings import REPEATABLE, SECONDS_PER_DAY, SWITCH, RolloutSettings, ToolSettings, bounded


@dataclass(frozen=True)
class WriterSettings(ApiSettings):
    """The model that writes the tasks. One behind an API is sent the tools' descriptions and results."""

    concurrency: int = bounded(16, least=1)
    """Maximum number of requests in flight, and of episodes that are open at once."""
    model: str = Config.model
    """Its name at writer.url, or else a Hugging Face name or a local folder."""
    temperature: float = bounded(0.7, least=0)
    """Sampling temperature."""
    max_new_tokens: int = bounded(4096, least=1)
    """Maximum length of one reply from an API, in tokens, with any reasoning. A local writer has at most 512."""


@dataclass(frozen=True)
class CallSettings:
    """How tool calls are run."""

    timeout: float = bounded(ToolSettings.timeout, above=0, most=SECONDS_PER_DAY)
    """Time limit of one tool call, in seconds."""
    mcp_shared: bool = False
    """All episodes share each MCP server, as in agentrl train."""


@dataclass(frozen=True)
class TasksConfig:
    """Has a model write tasks for your tools, which it really calls. Each setting has a flag and a YAML key."""

    tools: list[str] = field(default_factory=list, metadata=REPEATABLE)
    """The tools, as agentrl train takes them: a Python file, a schema file, a folder, an entry point or an MCP
    server."""
    count: int = bounded(200, least=1)
    """Number of tasks to write, with the held-out ones."""
    out: str = "tasks.jsonl"
    """A new file for the training tasks. Those held out from NAME.jsonl go to NAME.heldout.jsonl."""
    held_out: float = bounded(0.2, least=0, most=0.9)
    """The fraction of the tasks to set aside."""
    resume: bool = field(default=False, metadata=SWITCH)
    """Keep the tasks that are in --out, and add to them until there are --count."""
    max_calls: int = bounded(3, least=1, most=RolloutSettings.turns - 1)
    """Maximum number of calls in a task's solution."""
    about: str | None = None
    """Notes for the writer, such as who the users are, or names and ids that exist but that no tool lists."""
    state: dict = field(default_factory=dict)
    """The state with which every task starts, for functions that take one."""
    allow: list[str] = field(default_factory=list, metadata=REPEATABLE)
    """A tool that changes things, and is to be called even if its changes last."""
    read_only: list[str] = field(default_factory=list, metadata=REPEATABLE)
    """A tool that only reads, whatever its name suggests."""
    skip: list[str] = field(default_factory=list, metadata=REPEATABLE)
    """A tool that is neither called, nor offered by the tasks."""
    seed: int = bounded(0, least=0, most=2**32 - 1)
    """Random seed of the choice of calls, and of a local writer's sampling."""
    writer: WriterSettings = field(default_factory=WriterSettings)
    tool: CallSettings = field(default_factory=CallSettings)

    def __post_init__(self) -> None:
        check_values(self)
        check_api_settings("writer", self.writer)
