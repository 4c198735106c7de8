import asyncio
import time

from agentrl import Call, run_calls
from agentrl.config.settings import ToolSettings
from agentrl.tools.in_process import as_tools
from agentrl.tools.state import ToolState, using


def results(calls, tools):
    return [message["content"] for message in asyncio.run(run_calls(calls, tools))]


def test_state_is_kept_in_call_order_and_a_failed_call_changes_nothing():
    def note(text: str, state: dict) -> int:
        state.setdefault("notes", []).append(text)
        if text == "bad":
            raise ValueError("no")
        return len(state["notes"])

    with using(state := ToolState()):
        assert results([Call("note", {"text": text}) for text in ("a", "bad", "b")], [note]) == [
            "1",
            '{"error": "no"}',
            "2",
        ]
    assert state.values == {"notes": ["a", "b"]}


def test_a_function_that_hangs_or_exits_costs_only_its_call():
    def hang() -> None:
        while True:
            time.sleep(0.01)

    def leave() -> None:
        raise SystemExit(3)

    tools = as_tools([hang], ToolSettings(timeout=0.5)) + as_tools([leave], ToolSettings(timeout=300))
    hung, left = results([Call("hang", {}), Call("leave", {})], tools)
    assert hung == '{"error": "timed out after 0.5 seconds"}'
    assert "sys.exit(3)" in left


def test_no_more_calls_run_at_once_than_there_are_workers():
    running, most = set(), []

    async def work(number: int) -> None:
        running.add(number)
        await asyncio.sleep(0.01)
        most.append(len(running))
        running.remove(number)

    results([Call("work", {"number": number}) for number in range(6)], as_tools([work], ToolSettings(workers=2)))
    assert max(most) == 2
