"""Reading results, judging tools and wordings, and the reward of a written task."""

import json

import pytest

from agentrl.environment import Tool
from agentrl.episode import Call, Episode, Reply, StopReason, Task
from agentrl.rollout.rewards.terms import progress, solves
from agentrl.task_writer.access import decide_access
from agentrl.task_writer.facts import has_failed, read_facts
from agentrl.task_writer.knowledge import Knowledge, MadeCall
from agentrl.task_writer.plans import plans_of
from agentrl.task_writer.settings import TasksConfig
from agentrl.task_writer.wording import is_plainly_faithful, loses_or_leaks
from agentrl.tools.calls import no_handler
from agentrl.tools.effects import LoadedTool, Reach
from agentrl.training.evaluation.verdicts import verdict

LOANS = [{"id": "L1", "title": "Emma", "days": 9}, {"id": "L2", "title": "Dune", "days": 4}]
BY_TITLE = {("loan id", "L1", "Emma"), ("day", "9", "Emma"), ("loan id", "L2", "Dune"), ("day", "4", "Dune")}


@pytest.mark.parametrize(
    ("result", "pointed_to"),
    [
        (json.dumps(LOANS), BY_TITLE),
        (json.dumps({"results": LOANS}), BY_TITLE),
        ("\n".join(json.dumps(loan, indent=2) for loan in LOANS), BY_TITLE),
        ("Found these\n- id: L1, title: Emma, days: 9\n- id: L2, title: Dune, days: 4", BY_TITLE),
        ("id: L1\ntitle: Emma\ndays: 9\n\nid: L2\ntitle: Dune\ndays: 4", BY_TITLE),
        ('{"branch": {"name": "Harbour"}, "dueDate": null}', {("branch name", "Harbour", None)}),
        ("42", {("loan", "42", None)}),
        ('["Emma", "Dune"]', set()),
        ('[{"days": 9}, {"days": 4}]', set()),
        ("id: L1\ntitle: Em\n[cut: 50 more characters]", set()),
        ("You have borrowed two books from us this year.", set()),
    ],
)
def test_a_value_counts_only_if_a_request_can_point_to_it(result, pointed_to):
    facts = [fact for fact in read_facts("listLoans", result) if fact.is_unique]
    assert {(" ".join(f.name), str(f.value), f.selector and f.selector.value) for f in facts} == pointed_to


def test_errors_are_told_from_results():
    errors = ['{"error": "x"}', '{"success": false}', "Error: no", "Order 7 not found.", "No loans match."]
    results = ['{"error": null, "days": 0}', '{"ok": 0.5}', "Nobody", "3", '{"note": "not found"}']
    assert [text for text in errors + results if has_failed(text)] == errors


@pytest.mark.parametrize(
    ("name", "description", "read_only", "changes"),
    [
        ("deleteFile", "A tool for files.", None, True),
        ("github_create_issue", "", None, True),
        ("get_or_create_user", "", None, True),
        ("book_room", "", None, True),
        ("mail", "Sends a message.", None, True),
        ("status", "", False, True),
        ("book_details", "Returns a book.", None, False),
        ("get_run", "", None, False),
        ("run_query", "", True, False),
    ],
)
def test_a_declaration_or_else_the_verb_says_whether_a_tool_changes_things(name, description, read_only, changes):
    tools: list[Tool] = [LoadedTool(name, description, {}, no_handler, Reach.SHARED, read_only)]
    [access] = decide_access(tools, TasksConfig())
    assert (access.changes, access.is_called) == (changes, not changes)


def drafts(*steps):
    chain = [
        MadeCall.of(Call(name, arguments), json.dumps(result), "move" in name) for name, arguments, result in steps
    ]
    return {plan.draft(): plan for plan in plans_of(chain, Knowledge()) if len(plan.steps) == len(chain)}


FIND = ("find_member", {"name": "Ana"}, {"member_id": "M1", "branch": "Harbour"})
LIST = ("list_loans", {"member_id": "M1"}, LOANS)


def test_a_chain_with_a_needless_or_idle_call_gives_no_task():
    assert not drafts(FIND, ("list_loans", {"member_id": "M2"}, LOANS))
    assert not drafts(FIND, ("get_member", {"member_id": "M1"}, {"branch": "Harbour"}))
    assert not drafts(FIND, ("move_member", {"member_id": "M1", "branch": "Harbour"}, "ok"))
    moved = drafts(FIND, ("move_member", {"member_id": "M1", "branch": "Market"}, "ok"))
    assert list(moved) == ["Move the member with name 'Ana' to branch 'Market'."]


def test_a_draft_puts_what_a_thing_is_moved_to_before_its_other_arguments():
    note = ("get_note", {"id": "N1"}, {"reason": "Closer"})
    moved = drafts(note, ("move_member", {"member_id": "M1", "branch": "Market", "reason": "Closer"}, "ok"))
    assert list(moved) == ["Move the member with id 'M1' to branch 'Market', with the reason of the note with id 'N1'."]


@pytest.mark.parametrize(
    ("wording", "outcome"),
    [
        ("Can you tell me the days of the Dune loan of member Ana?", "kept"),
        ("What are the days of the loan of member Ana?", "lacks a value"),
        ("What are the days of the Dune loan of member Anabel?", "lacks a value"),
        ("What are the days of the Dune loan of member Ana, M1?", "gives away"),
        ("Are the days of the Dune loan of member Ana 4?", "gives away"),
        ("What are the days of the Dune loan of member Ana in 2020?", "a number of its own"),
        ("I'll find the days of the Dune loan of member Ana.", "an assistant's reply"),
        ("What is the Dune loan of member Ana?", "doubtful"),
        ("What are the days of the Dune loan and the member Ana?", "doubtful"),
        ("Cancel the days of the Dune loan of member Ana.", "doubtful"),
    ],
)
def test_a_request_must_say_what_its_draft_does(wording, outcome):
    plan = drafts(FIND, LIST)["What are the days of the loan with title 'Dune' of the member with name 'Ana'?"]
    assert outcome in (loses_or_leaks(wording, plan) or ("kept" if is_plainly_faithful(wording, plan) else "doubtful"))


LOOK, OTHER_LOOK = Call("find", {"name": "Ana"}), Call("find", {"name": "ana m"})
RENEW, WRONG_RENEW = Call("renew", {"id": "L1"}), Call("renew", {"id": "L2"})


@pytest.mark.parametrize(
    ("gold", "made", "is_right"),
    [
        ((LOOK,), (OTHER_LOOK, OTHER_LOOK), True),
        ((LOOK,), (), False),
        ((LOOK,), (LOOK, RENEW), False),
        ((LOOK, RENEW), (OTHER_LOOK, RENEW, LOOK), True),
        ((LOOK, RENEW), (LOOK,), False),
        ((LOOK, RENEW), (LOOK, WRONG_RENEW), False),
        ((LOOK, RENEW), (LOOK, RENEW, RENEW), False),
    ],
)
def test_any_look_ups_are_right_but_only_the_tasks_own_changes(gold, made, is_right):
    task = Task("t", ({"role": "user", "content": "Go."},), None, gold, ("Harbour",), {"free_tools": ["find"]})
    episode = Episode(task, (), (), StopReason.DONE, replies=(Reply(calls=made), Reply("It is Harbour.")))
    judged = verdict(episode)
    assert solves(episode) is judged["correct"] is judged["calls_correct"] is is_right
    assert (progress(episode) == 0.25) is is_right
