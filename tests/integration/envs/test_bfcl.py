"""BFCL's multi-turn tasks. To compare the verdicts on all of them: python -m tests.integration.envs.test_bfcl"""

import copy
import json
import random
import uuid
from collections import Counter

import psutil
import pytest

from agentrl import Call, Reply
from agentrl.training.setup.env_classes import find_environment
from tests.helpers.other_envs import play_one, play_together, require_package, tasks_of, train_one_step

CATEGORIES = ("base", "miss_func", "miss_param", "long_context")
ALTERATIONS = ("gold", "dropped", "reordered", "changed", "extra")


@pytest.fixture(autouse=True)
def package():
    require_package("bfcl_eval")


def scenarios_of(category):
    return find_environment("bfcl").module.read_scenarios(category)


def calling(name, **arguments):
    return Reply(calls=(Call(name, arguments),))


def changed(value, rng):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return rng.choice([value + 1, float(value), str(value)])
    if isinstance(value, str):
        return rng.choice([value + "x", value.upper()])
    return value[:-1] if isinstance(value, list) else {}


def altered(scenario, alteration, other_calls, rng):
    """The calls of each turn. An extra call is one of `other_calls` that is on offer from the start."""
    turns = copy.deepcopy(scenario.gold)
    calls = rng.choice([calls for calls in turns if calls])
    if alteration == "dropped":
        calls.pop(rng.randrange(len(calls)))
    elif alteration == "reordered":
        max(turns, key=len).reverse()
    elif alteration == "changed":
        arguments = rng.choice([call.arguments for calls in turns for call in calls if call.arguments])
        name = rng.choice(list(arguments))
        arguments[name] = changed(arguments[name], rng)
    elif alteration == "extra":
        offered = scenario.functions.keys() - scenario.withheld().keys()
        calls = rng.choice(turns)
        calls.insert(rng.randint(0, len(calls)), rng.choice([call for call in other_calls if call.name in offered]))
    return turns


def official_verdict(entry, turns, gold_sources):
    """Its failure, or None. The checker evaluates the calls, which here all come from BFCL's own data."""
    from bfcl_eval.eval_checker.multi_turn_eval.multi_turn_checker import multi_turn_checker

    def source(call):
        return f"{call.name}({','.join(f'{name}={value!r}' for name, value in call.arguments.items())})"

    steps = [[[source(call)] for call in calls] for calls in turns]
    model_name = f"m{uuid.uuid4().hex}"  # it keeps the simulators under this name
    return multi_turn_checker(steps, gold_sources, entry, "", model_name).get("error_type")


def verdicts(category, tasks):
    """For each task and alteration: its name, our failure and the official one."""
    module = find_environment("bfcl").module
    scenarios = scenarios_of(category)
    answers = module.read_lines(module.DATA / f"possible_answer/BFCL_v4_multi_turn_{category}.json")
    gold_sources = {row["id"]: row["ground_truth"] for row in answers}
    all_calls = [call for scenario in scenarios.values() for calls in scenario.gold for call in calls]

    for task in tasks:
        scenario = scenarios[task.id]
        for alteration in ALTERATIONS:
            turns = altered(scenario, alteration, all_calls, random.Random(task.id + alteration))
            replies = []
            for calls in turns:
                replies += [Reply(calls=tuple(calls)), "Done."] if calls else ["I can't."]
            episode = play_one("bfcl", task, replies, category=category)
            assert episode.success == (episode.state["failure"] is None)
            yield alteration, episode.state["failure"], official_verdict(scenario.entry, turns, gold_sources[task.id])


@pytest.mark.parametrize("category", CATEGORIES)
def test_verdicts_equal_the_official_checkers(category):
    tasks = tasks_of("bfcl", "all", category=category)
    odd_ones = [tasks[49], tasks[173]]  # gold calls a withheld function, and breaks a schema
    results = list(verdicts(category, random.Random(category).sample(tasks, 4) + odd_ones))

    assert [ours for _, ours, _ in results] == [official for _, _, official in results]
    assert {ours for alteration, ours, _ in results if alteration == "gold"} == {None}
    assert {ours is None for alteration, ours, _ in results if alteration != "gold"} == {True, False}


def test_no_variant_of_a_held_out_scenario_is_trained_on():
    numbers = {"train": set(), "heldout": set()}
    requests = {"train": set(), "heldout": set()}
    for category in CATEGORIES:
        for split in numbers:
            for task in tasks_of("bfcl", split, category=category):
                numbers[split].add(task.id.rpartition("_")[2])
                requests[split].add(task.messages[0]["content"])

    assert (len(numbers["train"]), len(numbers["heldout"])) == (160, 40)
    assert not numbers["train"] & numbers["heldout"]
    assert not requests["train"] & requests["heldout"]


def test_only_offered_functions_run_and_arguments_stay_data():
    task = tasks_of("bfcl", "all")[0]
    replies = [calling("rm", file_name="archive"), calling("_load_scenario", scenario={}), calling("cd", folder="1+1")]
    episode = play_one("bfcl", task, replies, only_needed_tools=True)

    assert {tool["function"]["name"] for tool in episode.tools} == {"cd", "mkdir", "mv", "grep", "sort", "diff"}
    first, second, third = (message["content"] for message in episode.messages if message["role"] == "tool")
    assert "unknown tool" in first
    assert "unknown tool" in second
    assert "1+1" in third


def test_a_withheld_function_runs_only_once_it_has_been_shown():
    task = tasks_of("bfcl", "all", category="miss_func")[0]
    solution = find_environment("bfcl").env_class(category="miss_func").demonstrate(task)
    episode = play_one("bfcl", task, [calling("sort", file_name="x"), *solution], category="miss_func")

    assert "sort" not in [tool["function"]["name"] for tool in episode.tools]
    assert "unknown tool" in episode.messages[2]["content"]
    assert any('"name": "sort"' in message["content"] for message in episode.messages if message["role"] == "user")
    assert episode.success
    assert episode.rewards["turns_passed"] == pytest.approx(1)


def test_episodes_do_not_share_what_the_simulators_keep_in_their_modules():
    from bfcl_eval.eval_checker.multi_turn_eval.func_source_code.long_context import CREDIT_CARD_EXTENSION

    task = tasks_of("bfcl", "all", category="long_context")[151]
    token = scenarios_of("long_context")[task.id].entry["initial_config"]["TravelAPI"]["access_token"]
    card = {"access_token": token, "card_id": next(iter(CREDIT_CARD_EXTENSION))}
    trip = {"travel_date": "2026-11-10", "travel_from": "SFO", "travel_to": "LAX", "travel_class": "economy"}
    balance = calling("get_credit_card_balance", **card)
    script = (task, [balance, calling("book_flight", **card, **trip), balance])

    first, second = play_together("bfcl", [script, script], category="long_context")
    later = play_one("bfcl", *script, category="long_context")
    assert first.messages[2] != first.messages[-1]
    assert first.messages == second.messages == later.messages


def test_an_endless_call_fails_its_episode_and_leaves_no_process():
    scenarios = scenarios_of("base")
    task = next(task for task in tasks_of("bfcl", "all") if "power" in scenarios[task.id].functions)
    children = psutil.Process().children()
    endless = play_one("bfcl", task, [calling("power", base=9, exponent=999_999_999)], call_seconds=1)
    other = play_one("bfcl", task, [calling("power", base=9, exponent=2)], call_seconds=300)

    assert (endless.success, endless.state["failure"]) == (False, "timeout")
    assert json.loads(other.messages[-1]["content"]) == {"result": 81}
    assert set(psutil.Process().children()) <= set(children)


def test_a_turn_has_at_most_twenty_steps():
    episode = play_one("bfcl", tasks_of("bfcl", "all")[0], [calling("pwd")] * 30)
    assert (len(episode.replies), episode.state["failure"]) == (21, "multi_turn:force_terminated")


def test_the_recipe_trains_and_evaluates(cli, terse, tmp_path):
    flags = ["--max_tasks=4", "--warm_start.steps=1", "--warm_start.batch=1", "--rollout.max_tokens=12000"]
    line, _ = train_one_step(cli, tmp_path, terse, "bfcl", *flags)
    assert line["success"] == 0

    status, out, err = cli("eval", "--config", tmp_path / "run/config.yaml", "--model", terse, "--data=all", "--json")
    assert status == 0, err
    assert json.loads(out)["accuracy"] == 0


if __name__ == "__main__":
    for name in CATEGORIES:
        counts = Counter()
        for kind, our_failure, official_failure in verdicts(name, tasks_of("bfcl", "all", category=name)):
            counts["equal" if our_failure == official_failure else "DIFFERENT"] += 1
            counts[f"{kind} passes"] += official_failure is None
        print(name, dict(counts), flush=True)
