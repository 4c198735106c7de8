"""Tasks whose prompt does not fit are left out of training."""

import asyncio
import itertools

import pytest

from agentrl.config.parsing import parse_config
from agentrl.data.sampler import SamplerState
from agentrl.errors import InputError
from agentrl.training.curriculum import plan_tasks, read_pools
from agentrl.training.long_prompts import LongPrompts
from tests.helpers.episodes import make_runner
from tests.helpers.files import write_rows


def rows(count, long_ids):
    return [
        {"question": f"{n}? " + "word " * 99 * (n in long_ids), "answer": n, "tools": []} for n in range(1, count + 1)
    ]


def drawn_ids(tmp_path, task_rows, steps, *flags):
    """The ids that a run of that many steps trains on."""
    data = write_rows(tmp_path / "rows", task_rows)
    config = parse_config(
        [f"--data={data}", f"--steps={steps}", "--batch=2", "--warm_start.steps=0", "--eval.every=0", *flags]
    )
    pools = read_pools(config)
    long_prompts = LongPrompts(config, pools)
    asyncio.run(long_prompts.check(make_runner(max_tokens=64)))
    tasks, _ = plan_tasks(config, pools, long_prompts.left_out).sampler.draw(2 * steps, SamplerState())
    return [int(task.id) for task in tasks]


def test_a_long_row_is_left_out_and_named(tmp_path, caplog):
    assert set(drawn_ids(tmp_path, rows(10, {10}), 5)) == set(range(1, 10))
    assert "Leaving out task 10, whose prompt is too long" in caplog.text


def test_replacements_are_checked_too_and_a_longer_run_starts_alike(tmp_path):
    long_ids = set(range(1, 301, 4))
    runs = [drawn_ids(tmp_path, rows(300, long_ids), steps) for steps in (1, 60, 100)]
    assert not long_ids.intersection(runs[-1])
    for shorter, longer in itertools.pairwise(runs):
        assert longer[: len(shorter)] == shorter


@pytest.mark.parametrize(
    ("long_ids", "flags"), [(range(1, 6), []), ([1], ["--rollout.skip_long=0"]), (range(11), ["--rollout.skip_long=1"])]
)
def test_too_many_are_refused(tmp_path, long_ids, flags):
    with pytest.raises(InputError, match="is too long"):
        drawn_ids(tmp_path, rows(10, long_ids), 5, *flags)
