"""The one retry rule, on a clock that only sleeping moves, and the client that serves blocking callers."""

import asyncio
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

from agentrl.engines.remote import retries
from agentrl.engines.remote.client import HttpClient, ServerKind
from agentrl.engines.remote.retries import RetryRule, ServerBusy, ServerUnreachable
from agentrl.errors import InputError, RunError
from tests.helpers.chat_api import KEY, chat_api, refusal
from tests.helpers.processes import wait_until

KIND = ServerKind("test", "a", "test", "TEST_KEY", "TEST_KEY")
BODY = {"messages": []}


class SkippingLoop(asyncio.SelectorEventLoop):
    """Where it would wait for a timer, its clock jumps there."""

    def __init__(self):
        super().__init__()
        self.now = 0.0
        self._selector.select = self.skip

    def skip(self, seconds):
        self.now += seconds + 1e-6
        return []

    def time(self):
        return self.now


@pytest.fixture
def loop(monkeypatch):
    loop = SkippingLoop()
    monkeypatch.setattr(retries, "monotonic", loop.time)
    yield loop
    loop.close()


def send_all(loop, rule, attempt, count):
    async def gather():
        return await asyncio.gather(*(rule.run(attempt) for _ in range(count)), return_exceptions=True)

    return loop.run_until_complete(gather())


def limited(loop, per_minute, retry_after=None):
    """A server that counts what it has served in the last minute."""
    served = []

    async def attempt():
        await asyncio.sleep(0.1)
        if sum(moment > loop.now - 60 for moment in served) >= per_minute:
            raise ServerBusy("too many", retry_after)
        served.append(loop.now)
        return "ok"

    return attempt


@pytest.mark.parametrize("retry_after", [None, 0, 1, 60])
@pytest.mark.parametrize("timeout", [5, 300])
def test_a_limit_per_minute_is_outlasted_for_as_long_as_requests_get_through(loop, retry_after, timeout):
    rule = RetryRule(1, timeout, concurrency=16)
    assert send_all(loop, rule, limited(loop, 10, retry_after), 100) == ["ok"] * 100
    assert 9 * 60 < loop.now < 11 * 60


@pytest.mark.parametrize("retry_after", [None, 1, 30])
def test_a_server_that_stays_busy_is_waited_for_only_once(loop, retry_after):
    rule = RetryRule(4, 300, concurrency=16)
    for _ in range(3):
        outcomes = send_all(loop, rule, limited(loop, 0, retry_after), 100)
        assert {type(outcome) for outcome in outcomes} == {ServerBusy}
    assert 120 < loop.now < 160

    loop.now += 600
    assert send_all(loop, rule, limited(loop, 0), 1)[0].tries > 5


def test_a_dead_server_uses_up_the_retries(loop):
    async def attempt():
        raise ServerUnreachable("down")

    outcomes = send_all(loop, RetryRule(4, 300, concurrency=2), attempt, 50)
    assert {outcome.tries for outcome in outcomes} == {5}
    assert loop.now == pytest.approx(0.5 + 1 + 2 + 4, abs=0.1)


def test_without_retries_a_busy_server_is_not_waited_for(loop):
    assert send_all(loop, RetryRule(0, 300), limited(loop, 0), 1)[0].tries == 1


def test_an_inference_server_gets_the_same_rule_and_its_errors_hide_the_key(monkeypatch):
    monkeypatch.setattr(retries, "BASE_DELAY_SECONDS", 0)
    answers = [*[refusal(429, "slow down")] * 3, refusal(503, "full"), "ok", refusal(400, f"not with {KEY}")]
    with chat_api(answers) as api:
        client = HttpClient(api.url, KIND, timeout=300, retries=2, key=KEY)
        try:
            assert client.request_with_retries("/chat/completions", BODY)["model"] == "m"
            with pytest.raises(RunError, match=r"with 400: not with \[key\]"):
                client.request("/chat/completions", BODY)
        finally:
            client.close()


def test_closing_a_client_frees_its_callers_and_leaves_no_thread():
    before = set(threading.enumerate())
    with chat_api(lambda body: refusal(429, "wait", Retry_After=100)) as api, ThreadPoolExecutor(1) as caller:
        client = HttpClient(api.url.replace("127.0.0.1", "localhost"), KIND, timeout=300, retries=1)
        waiting = caller.submit(client.request_with_retries, "/chat/completions", BODY)
        wait_until(lambda: api.bodies)
        client.close()
        new_threads = set(threading.enumerate()) - before
        assert not [thread for thread in new_threads if "asyncio" in thread.name or "run_forever" in thread.name]

        assert isinstance(waiting.exception(), CancelledError)
        with pytest.raises(RunError, match="is closed"):
            client.request("/chat/completions", BODY)


@pytest.mark.parametrize("ending", ["?key=secret", "#secret", ":secret", ":secret@127.0.0.1"])
def test_a_server_url_that_may_hold_a_key_is_refused_without_being_shown(ending):
    with pytest.raises(InputError, match="must look like") as caught:
        HttpClient(f"http://127.0.0.1{ending}", KIND, timeout=300, retries=0)
    assert "secret" not in str(caught.value)
