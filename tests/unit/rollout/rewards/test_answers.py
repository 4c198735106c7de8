"""Whether a text states an answer."""

import pytest

from agentrl.rollout.rewards.answers import states_answers
from agentrl.rollout.rewards.numbers import numbers_in


@pytest.mark.parametrize(
    ("text", "gold"),
    [
        ("245 × 73 = 17,885.", "17885"),
        ("17885.0", "17885"),
        ("245 * 73 is **17885**", "17,885"),
        ("结果是１７８８５。", "17885"),
        ("It is −6°C.", "-6"),
        ("First I get 12. Then 3 more. So it is 15.", "15"),
        ("$7.21", "7.21"),
        ("It is 15:30:00 there.", "15:30"),
        ('That is "good  MORNING".', "Good morning"),
        ("翻译是早上好啊", "早上好"),
    ],
)
def test_an_answer_counts_however_it_is_written(text, gold):
    assert states_answers(text, [gold]) == [True]


@pytest.mark.parametrize(
    ("text", "gold"),
    [
        ("", "4"),
        # Another number that contains it
        ("14", "4"),
        ("-4", "4"),
        ("4.5", "4"),
        ("0.4", "4"),
        ("4,000", "4"),
        ("4:30", "4"),
        ("4e3", "4"),
        ("115:30", "15:30"),
        # One of several numbers
        ("1 2 3 4 5", "4"),
        ("1 2 3 4", "4"),
        ("1,2,3,4", "4"),
        ("3 or 4", "4"),
        ("4\n5", "4"),
        ("It is 4. Or 5.", "4"),
        ("4 + 1 = 5", "4"),
        ("3-4", "4"),
        ("3/4", "4"),
        # Part of a word
        ("x4", "4"),
        ("Parisian", "Paris"),
        ("colder", "cold"),
    ],
)
def test_a_part_of_something_else_or_one_of_several_guesses_does_not_count(text, gold):
    assert states_answers(text, [gold]) == [False]


def test_numbers_from_the_conversation_may_stand_beside_the_answer():
    text = "100 km is 62.1371 miles, at 28°C and 65% humidity"
    given = numbers_in('Convert 100 km {"humidity": "65%"}')

    assert states_answers(text, ["62.1371", "28", "5"], given) == [True, True, False]
    assert states_answers(text, ["62.1371"]) == [False]


def test_a_code_needs_its_leading_zero():
    assert states_answers("02134", ["02134"]) == [True]
    assert states_answers("2134", ["02134"]) == [False]


@pytest.mark.parametrize("gold", ["2024-01-31", "31/01/2024", "1/31/2024", "31.01.2024", "2024/01/31", "31 Jan 2024"])
def test_a_date_counts_in_any_clear_spelling(gold):
    replies = ["On 2024-01-31.", "January 31st, 2024", "31 January 2024", "1/31/2024", "1 January 2024", "2024-01-30"]
    assert [states_answers(reply, [gold])[0] for reply in replies] == [True] * 4 + [False] * 2


def test_an_unclear_date_counts_only_as_it_is_written():
    assert states_answers("02/01/2024", ["2024-01-02"]) == [False]
    assert states_answers("2024-01-02", ["01/02/2024"]) == [False]
    assert states_answers("01/02/2024", ["01/02/2024"]) == [True]


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("About $2.5 million.", "2500000", "2.5"),
        ("5000000", "5 million", "5 billion"),
        ("It is 1 000.", "1000", "1"),
        ("12\u202f345 people", "12345", "345"),
    ],
)
def test_a_scale_and_groups_of_digits_are_part_of_the_number(text, right, wrong):
    assert [states_answers(text, [gold])[0] for gold in (right, wrong)] == [True, False]
