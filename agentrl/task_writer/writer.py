"""What the writer is asked. Each prompt begins with what all share, which a local model then computes once."""

import contextlib
from collections.abc import Sequence

from agentrl.config.settings import RolloutSettings
from agentrl.engines.clients.interface import Llm, LlmError, LlmReply, LlmRequest
from agentrl.environment import Tool
from agentrl.episode import Call, Json
from agentrl.system.files import strict_json
from agentrl.system.secrets import redacted
from agentrl.task_writer.knowledge import MadeCall
from agentrl.task_writer.plans import Plan
from agentrl.task_writer.settings import WriterSettings
from agentrl.tools.schemas import call_error

MAX_SHOWN_TOOLS = 12  # in one prompt
SAVER = "save_examples"
CALL_EXAMPLES = 5  # in one reply

WORDING = """Rewrite each draft as the message that a person would send to an assistant. Keep its meaning, and every \
quoted value and number as it is. Add no facts, and do not answer it. Reply as {"request": "..."}."""
FREELY = "Use your own words for this one, and not the draft's or the tools' terms."
MANNERS = (
    "Be terse, as in a chat.",
    "Begin with a short, plausible reason for asking, with no names or numbers in it.",
    "Be polite and a little wordy.",
    "Write casually.",
    "Describe the situation first, and ask last.",
    "Write as a colleague who is in a hurry.",
)
# About other things than any tools are likely to be, so that words copied from them stand out.
EXAMPLES = {
    "What is the wingspan of the glider with name 'Kestrel'?": "Can you tell me the wingspan of the glider Kestrel?",
    "Cancel the lesson with topic 'Knots' of the sailor with name 'Ida Berg'.": (
        "Please cancel the Knots lesson of the sailor Ida Berg."
    ),
    "What is the altitude of the hut of the trail with code 'T7'?": "I need the altitude of the hut on trail T7.",
    "Add hive for meadow 'Elm Field' and frames 12.": "Add a hive with 12 frames to the meadow Elm Field.",
    "What is the vintage of the cask with label 'Old Oak' of the cellar of the winery with name 'Duval'?": (
        "What's the vintage of the Old Oak cask in the cellar of the Duval winery?"
    ),
}
_REQUEST: Json = {
    "type": "object",
    "properties": {"request": {"type": "string"}},
    "required": ["request"],
    "additionalProperties": False,
}


def _narrowed(tool: Tool, parameters: Sequence[str]) -> Json:
    """The tool's schema with just these parameters."""
    narrowed = {
        "type": "object",
        "properties": {name: tool.parameters["properties"][name] for name in parameters},
        "required": [name for name in tool.parameters.get("required", ()) if name in parameters],
        "additionalProperties": False,
    }
    return Tool(tool.name, tool.description, tool.parameters | narrowed, tool.run).schema()


class Writer:
    """Is an `Llm` too. Its other methods give None for a reply that is of no use, and raise `LlmError` for none.

    `notes` are what the user and the tools' servers say about the tools.
    """

    def __init__(self, llm: Llm, settings: WriterSettings, notes: Sequence[str]) -> None:
        self.requests = 0
        self.errors: list[LlmError] = []
        self.max_new_tokens = settings.max_new_tokens
        if not settings.url:
            self.max_new_tokens = min(settings.max_new_tokens, RolloutSettings.max_new_tokens)
        self._llm = llm
        self._temperature = settings.temperature
        self._notes = list(notes)

    async def complete(self, request: LlmRequest) -> LlmReply:
        self.requests += 1
        try:
            return await self._llm.complete(request)
        except LlmError as error:
            self.errors.append(error)
            raise

    async def examples(self, tool: Tool, parameters: Sequence[str], context: Sequence[str], seed: int) -> list[Json]:
        """Several sets of values for these parameters. Asked for one at a time, a model gives the same each time."""
        arguments = _narrowed(tool, parameters)["function"]["parameters"]
        definitions = {key: arguments.pop(key) for key in ("$defs", "definitions", "$schema") if key in arguments}
        listed = {"type": "array", "items": arguments, "minItems": CALL_EXAMPLES, "maxItems": CALL_EXAMPLES}
        schema = {"type": "object", "properties": {"examples": listed}, "required": ["examples"], **definitions}
        description = f"Saves examples of arguments for {tool.name}: {tool.description}"
        saver = Tool(SAVER, description, schema | {"additionalProperties": False}, tool.run)

        text = f"Save {CALL_EXAMPLES} different, short, realistic examples of {' and '.join(parameters)}."
        call = await self._call("\n".join([*context, text]), [saver.schema()], seed)
        examples = call.arguments.get("examples") if call else None
        if not isinstance(examples, list):
            return []
        return [example for example in examples if isinstance(example, dict) and example.keys() == set(parameters)]

    async def next_call(self, chain: Sequence[MadeCall], tools: Sequence[Tool], seed: int) -> Call | None:
        """A call that builds on the chain's last result."""
        lines = ["Make the call that a user would most likely want next. It must use a value from the last result."]
        lines += [step.told() for step in chain]
        schemas = [_narrowed(tool, list(tool.parameters.get("properties", ()))) for tool in tools]
        call = await self._call("\n".join(lines), schemas, seed)
        return call if call and not call_error(call, schemas) else None

    async def request(self, plan: Plan, tools: Sequence[Tool], is_free: bool, seed: int) -> str | None:
        """The plan's draft in a user's words. The writer sees no result, so it can't give one away."""
        about = [*self._notes, *(f"{tool.name}: {' '.join(tool.description.split())[:200]}" for tool in tools)]
        context = "\n".join(["The assistant has these tools, which the person does not know of:", *about])
        messages = [{"role": "system", "content": f"{WORDING}\n\n{context}"}]
        for draft, example in EXAMPLES.items():
            messages.append({"role": "user", "content": f"Draft: {draft}"})
            messages.append({"role": "assistant", "content": strict_json.dumps({"request": example})})
        manner = f"{FREELY} {MANNERS[seed % len(MANNERS)]}\n" if is_free else ""
        messages.append({"role": "user", "content": f"{manner}Draft: {plan.draft()}"})

        request = LlmRequest(redacted(messages), self._temperature, self.max_new_tokens, schema=_REQUEST, seed=seed)
        text = (await self.complete(request)).reply.content
        with contextlib.suppress(ValueError, KeyError, AttributeError):  # not every API holds a reply to its schema
            return " ".join(strict_json.read_at(text, text.index("{"))[0]["request"].split())
        return None

    async def _call(self, text: str, tools: Sequence[Json], seed: int) -> Call | None:
        messages = redacted([{"role": "user", "content": "\n".join([*self._notes, text])}])
        request = LlmRequest(messages, self._temperature, self.max_new_tokens, redacted(list(tools)), True, seed=seed)
        answer = await self.complete(request)
        calls = [call for call in answer.reply.calls if not call.error]
        return calls[0] if calls and not answer.cut_off else None
