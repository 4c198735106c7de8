"""Answers in mathematics."""

import pytest

from agentrl.rollout.rewards.answers import checker_for, states_answers
from agentrl.rollout.rewards.numbers import numbers_in

RIGHT = [
    ("10000", r"Total: \boxed{10{,}000}"),
    ("10000", r"\boxed{10,\!000}"),
    ("10000", r"It is $10\,000$."),
    (r"10,\!000", "10000"),
    (r"\frac{2}{3}", r"\boxed{\dfrac{2}{3}}"),
    (r"\frac{2}{3}", "It is 2/3."),
    (r"\frac{2}{3}", "It is 2/3, or about 0.67."),
    (r"\frac{2}{3}", r"So $\frac46$."),
    (r"\frac{2}{3}", "⅔"),
    (r"\frac{1}{3}", r"\boxed{0.333333}"),
    (r"-\frac{2}{3}", r"\boxed{\frac{-2}{3}}"),
    ("3/2", r"\boxed{1\frac{1}{2}}"),
    ("0.5", r"\boxed{\frac{1}{2}}"),
    ("0.5", "It is 1/2."),
    ("0.5", "It is 50%."),
    (r"50\%", "50%"),
    (r"50\%", r"\boxed{0.5}"),
    ("72", r"48 \times 1.5 = \boxed{72}"),
    ("72", r"$48 \times 1.5 = 72$"),
    ("72", r"\boxed{48 \times 1.5 = 72}"),
    ("72", r"With 3 boxes of 24 we get \boxed{72}. Step 2 was the hardest."),
    ("72", r"\boxed{72}. So it is \boxed{72.0}"),
    ("72", r"\boxed 72"),
    ("72", r"\boxed{x = 72}"),
    ("72", "First 3, then 5. <answer>72</answer> I hope 1 is enough."),
    ("-5", "The balance is -$5."),
    ("-5", r"\boxed{-\$5}"),
    ("$1,200", "It costs 1200 dollars."),
    ("1500", r"$1.5 \times 10^3$"),
    ("3", r"\boxed{\sqrt{9}}"),
    ("3", r"It is $\sqrt{9}$."),
    ("3", r"$\sqrt{9} = 3$"),
    ("1e-5", r"\boxed{10^{-5}}"),
    ("1024", r"\boxed{2^{10}}"),
    # A unit
    ("12", r"\boxed{12 \text{ cm}}"),
    ("12", r"\boxed{12\,\text{cm}^2}"),
    ("12", r"\boxed{12} apples"),
    ("12", "It is 12 m²."),
    ("12", "12km"),
    ("90", r"\boxed{90^\circ}"),
    (r"90^\circ", "It is 90 degrees."),
    (r"5\text{ cm}", r"\boxed{5}"),
    (r"5\text{ cm}", "It is 5 cm."),
    # An aside
    ("4", "4. I used 2 tools."),
    ("4", "4. It took 3 steps."),
    ("4", "It is 4. We used 2 tools."),
    ("4", "It is 4. I ran 2 different queries and 3 steps."),
    ("4", "Using 2 tools, I got 4."),
    ("4", "The answer is 4. A spider has 8 legs."),
    ("2", "I used 2 tools."),
    (r"\sqrt{2}", r"It is $\sqrt{2}$. I used 2 tools."),
    # Expressions
    (r"\sqrt{2}", r"\boxed{\frac{2}{\sqrt{2}}}"),
    (r"2\sqrt{2}", r"The answer is $\sqrt{8}$."),
    (r"2\sqrt{2}", "It is 2√2 ≈ 2.83."),
    (r"2\sqrt{2}", "It is 2*sqrt(2)."),
    (r"2\sqrt{2}", r"The answer is \(2\sqrt2\). It follows from $x^2 = 8$."),
    (r"2\sqrt{2}", r"Since $a = 2$, the length of $c$ is $2 \sqrt 2$."),
    (r"12\pi", r"\boxed{\pi \cdot 12}"),
    (r"4\pi", "The area is **4π**."),
    ("x^2+2x+1", r"\boxed{(x+1)^2}"),
    ("2x+1", "It is 1 + 2x."),
    ("(1, 2)", r"\boxed{\left(1,2\right)}"),
    (r"(-\infty, 3]", r"So $(-\infty,3]$."),
    ("2, 3", r"\boxed{3} and \boxed{2}"),
    (r"\text{Evelyn}", "It is Evelyn."),
]

WRONG = [
    (r"\frac{2}{3}", r"\boxed{-\frac{2}{3}}"),
    (r"\frac{2}{3}", r"It is $-\frac{2}{3}$."),
    (r"\frac{2}{3}", r"$1\frac{2}{3}$"),
    (r"\frac{2}{3}", r"$\frac{2}{3}\pi$"),
    (r"\frac{2}{3}", "0.67"),
    (r"\frac{2}{3}", "On 2/3/2024."),
    (r"\sqrt{2}", r"\boxed{3\sqrt{2}}"),
    (r"\sqrt{2}", r"It is $3\sqrt{2}$."),
    (r"\sqrt{2}", r"It is 1 + \sqrt{2}."),
    ("4", r"\boxed{4\pi}"),
    ("4", r"\boxed{4x}"),
    ("4", r"\boxed{\pm 4}"),
    ("4", r"\boxed{4!}"),
    ("4", r"\boxed{x > 4}"),
    ("4", r"\boxed{x <= 4}"),
    ("4", r"\boxed{x != 4}"),
    ("4", "It is not 4."),
    ("4", "It is minus 4."),
    ("4", "It is 4π."),
    ("4", r"It is $4 + \pi$."),
    ("4", r"It is $\frac{\pi}{4}$."),
    ("4", r"It is $e^4$."),
    ("42", "4²"),
    ("9", r"\boxed{\sqrt{9}}"),
    ("9", "It is √9."),
    ("5", "The balance is -$5."),
    ("5", "It is –5."),
    (r"50\%", "0.5%"),
    ("x+1", "-x+1"),
    ("(1, 2)", r"\boxed{(2, 1)}"),
    ("[0, 1)", r"\boxed{[0, 1]}"),
    ("0.0000001", r"\boxed{0.0000002}"),
    (r"\frac{\pi}{10^8}", r"\boxed{0.0}"),
    ("3 km", "It is 1.3 km."),
    # Hedges
    ("4", r"\boxed{3} or \boxed{4}"),
    ("4", r"\boxed{4}. No, \boxed{3}"),
    ("4", r"\boxed{3}, though 4 is near."),
    ("4", r"\boxed{3, 4}"),
    ("4", r"\boxed{3 \text{ or } 4}"),
    ("4", r"\boxed{x = 3, x = 4}"),
    ("4", r"\boxed{4} or 5"),
    ("4", r"$\boxed{4}$. Or maybe 5."),
    ("4", r"3 or $\boxed{4}$"),
    ("4", "<answer>3</answer><answer>4</answer>"),
    ("4", "The answer is 4. It could be 5 apples."),
    ("4", "The answer is 4 apples. She has 5 apples."),
    ("4", "She has 4 apples. Then she buys 2 pears."),
    ("2", "4. I used 2 tools."),
    ("8", "The answer is 4. A spider has 8 legs."),
    (r"\frac{2}{3}", "1/3 or 2/3"),
    (r"\sqrt{2}", r"$\sqrt{3}$ or $\sqrt{2}$"),
    (r"\sqrt{2}", r"$\sqrt{3}$, $\sqrt{2}$"),
    (r"\sqrt{2}", r"$x = \sqrt{3}$ or $x = \sqrt{2}$"),
    (r"\sqrt{2}", r"The answer is $\sqrt{2}$. Or maybe $\sqrt{3}$."),
]


def is_stated(gold, reply, question=""):
    [stated] = states_answers(reply, [gold], numbers_in(question))
    return stated


@pytest.mark.parametrize(("gold", "reply"), RIGHT)
def test_an_equal_value_is_right_however_it_is_written(gold, reply):
    assert is_stated(gold, reply)


@pytest.mark.parametrize(("gold", "reply"), WRONG)
def test_another_value_or_a_hedge_is_wrong(gold, reply):
    assert not is_stated(gold, reply)


@pytest.mark.parametrize(
    ("question", "gold", "reply"),
    [
        ("What is 245 * 73?", "17885", r"\boxed{73 \times 245}"),
        ("What is 144/12?", "12", "144/12"),
        ("What is 144/6?", "24", r"\boxed{\frac{144}{6}}"),
        ("What is 7/2?", "3.5", "7/2"),
        ("What is the root of 81?", "9", r"\boxed{\sqrt{81}}"),
    ],
)
def test_the_question_s_own_sum_is_no_answer(question, gold, reply):
    assert not is_stated(gold, reply, question)


def test_each_of_several_answers_may_have_a_box():
    assert states_answers(r"\boxed{2} and \boxed{\sqrt{3}}", ["2", r"\sqrt3"]) == [True, True]
    assert states_answers(r"\boxed{2, 3}", ["2", "3"]) == [True, True]
    assert states_answers(r"\boxed{2} in Paris", ["2", "Paris", "3"]) == [True, True, False]
    assert states_answers(r"\boxed{2}, \boxed{3}, \boxed{4}", ["2", "3"]) == [False, False]


@pytest.mark.parametrize("gold", ["02134", "2024-01-05", "1/2/2024", "15:30", "B12", "3-1", "C++", r"C:\temp", "U.S."])
def test_codes_dates_and_names_are_text(gold):
    assert checker_for(gold) == "text"
    assert is_stated(gold, f"It is {gold}, I think.")
