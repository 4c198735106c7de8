"""Multiple choice, aliases, and checkers that a row names."""

import pytest

from agentrl.rollout.rewards.answers import states_answers


@pytest.mark.parametrize(
    ("gold", "reply"),
    [
        ("A", "A"),
        ("A", "a"),
        ("A", "(A)"),
        ("A", "**A.**"),
        ("A", "The answer is A, since a whale is a mammal."),
        ("A", "The answer is A because whales have lungs."),
        ("A", "A is correct."),
        ("A", "A whale is a mammal, so A."),
        ("A", "I think it's A."),
        ("A", "Answer: A"),
        ("A", "A) a whale"),
        ("B", "A whale is a mammal, so the answer is B."),
        ("B", "A whale is a mammal. I would say B."),
        ("B", "b)"),
        ("B", "the answer is b"),
        ("B", "B. Whales have lungs, while C has gills."),
        ("B", "It is B, not A."),
        ("B", "B, e.g. a whale, has vitamin D at 20 °C."),
        ("B", "A and C are wrong, which leaves B."),
        ("B", "A. Cod has gills.\nB. Whales have lungs.\n\nThe correct option is (B)."),
        ("B", r"A is tempting. $\boxed{\text{(B)}}$"),
        ("B", "A or C? <answer>B</answer>"),
        ("B", "答案是B。"),
        ("(B)", "B"),
        ("C", "The answer is C. B is a distractor."),
        ("C", "The answer is C, and B is wrong."),
        ("A, C", "The answer is C and A."),
        ("I", "I"),
        ("I", "I think the answer is I."),
        ("K", "Its symbol is K."),
    ],
)
def test_the_right_letter_passes(gold, reply):
    assert states_answers(reply, [gold]) == [True]


@pytest.mark.parametrize(
    ("gold", "reply"),
    [
        ("A", "The answer is B, since a whale is a mammal."),
        ("A", "A, B, C or D"),
        ("A", "A B C D"),
        ("A", "A. B. C. D."),
        ("A", "A\nB\nC\nD"),
        ("A", "A. Cod B. Whale C. Eel"),
        ("A", "a) cod b) whale"),
        ("A", "A/B"),
        ("A", "A. Or B."),
        ("A", "A whale is a mammal."),
        ("A", "It is a mammal."),
        ("A", "The answer is a mammal."),
        ("A", "Answer: A whale."),
        ("A", "The answer is not A."),
        ("A", "A is wrong."),
        ("A", "The answer is A or B."),
        ("A", "The answer is A and B."),
        ("A", "The answer is A, or maybe B."),
        ("A", "The answer is A. It could also be B."),
        ("A", "The answer is A. The answer is B."),
        ("A", "A is correct. B is correct."),
        ("A", r"\boxed{A} \boxed{B}"),
        ("A", r"\boxed{A} or B"),
        ("B", "The answer is C. B is a distractor."),
        ("B", "The answer is A, or maybe B."),
        ("C", "It has vitamin C."),
        ("E", "Fish, e.g. cod, i.e. not whales."),
        ("A, C", "A, C, D"),
        ("A, C", "A"),
        ("D", "I'd rather not."),
        ("I", "I do not know."),
        ("I", "I, for one, do not know."),
        ("I", "Neither do I."),
        ("I", "I'm not sure, and I can't tell."),
    ],
)
def test_a_word_a_rejected_letter_or_a_list_does_not(gold, reply):
    assert states_answers(reply, [gold]) == [False]


def test_an_option_can_be_chosen_by_its_text():
    def is_right(reply):
        return states_answers(reply, ["B"], choices=["York", "New York", "Lima"])[0]

    assert is_right("It is New York.")
    assert not is_right("It is York.")
    assert not is_right("New York or Lima")
    assert not is_right("C, though New York is larger.")


def test_any_one_alias_is_right():
    def is_right(reply):
        return states_answers(reply, ["New York City"], aliases=["NYC", "5"])[0]

    assert [is_right(reply) for reply in ("It is New York City.", "nyc", "It is 5.0")] == [True] * 3
    assert [is_right(reply) for reply in ("It is Paris.", "4 or 5", "NYC? <answer>Paris</answer>")] == [False] * 3


@pytest.mark.parametrize(
    ("checker", "gold", "right", "wrong"),
    [
        ("exact", "Paris", "paris.", "It is Paris."),
        ("exact", "Beatles", "Well... <answer>The Beatles</answer>", "The Beatles, I think"),
        ("text", "1.10", "Version 1.10, of 2020", "1.1"),
        ("math", "007", "7", "8"),
        ("math", "ab", r"\boxed{b \cdot a}", r"\boxed{-ab}"),
    ],
)
def test_a_named_checker_overrides_the_answer_s_form(checker, gold, right, wrong):
    assert states_answers(right, [gold], checker=checker) == [True]
    assert states_answers(wrong, [gold], checker=checker) == [False]
    assert states_answers(right, [gold]) != [True] or states_answers(wrong, [gold]) != [False]
