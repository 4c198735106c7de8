"""Runs on the environment in faulty_env.py."""

import itertools

from tests.helpers.files import ROOT, read_lines


def faulty_flags(folder, model, env_class, steps, every=20):
    flags = {"env": f"{ROOT}/tests/helpers/faulty_env.py:{env_class}", "env_args.log": folder / "log"}
    flags |= {"env_args.every": every, "model": model, "out": folder / "run", "steps": steps, "batch": 2, "group": 4}
    flags |= {"warm_start.steps": 0, "rollout.max_new_tokens": 6, "rollout.timeout": 0.5, "rollout.concurrency": 5}
    flags["config"] = "cispo"  # whose groups have one size, so that the episodes can be counted
    return ["train", *(f"--{name}={value}" for name, value in flags.items()), "--compute.device=cpu"]


def assert_each_was_closed_once(log, most_open=5):
    events = read_lines(log)
    opened = [event["number"] for event in events if event["event"] == "open"]
    closed = [event["number"] for event in events if event["event"] == "close"]
    assert sorted(closed) == sorted(set(opened))
    assert max(itertools.accumulate(1 if event["event"] == "open" else -1 for event in events)) == most_open
