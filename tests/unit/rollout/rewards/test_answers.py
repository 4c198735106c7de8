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


@pytest.mark.parametrize(
    ("gold", "reply"),
    [
        ("Paris.", "Paris"),
        ("O’Brien", "O'Brien"),
        ("O'Brien", "It is O’Brien."),
        ("New York", "New\nYork"),
        ("Where are you?", 'It means "Where are you?"'),
        ("Where are you?", "Where are you?"),
        ("St. Louis", "The answer is St. Louis."),
        ("sunny", "It is sunny and 22°C in Oslo."),
        ("Oslo", "It is sunny and 22°C in Oslo."),
        ("22°C", "It is sunny and 22°C in Oslo."),
        ("sunny", "It is sunny and warm."),
        ("Paris", "It is in Paris, France."),
        ("Paris", "Paris, France"),
        ("France", "It is in Paris, France."),
        ("Seoul", "Seoul, South Korea"),
        ("London", "London, UK"),
        ("Austin", "Austin, TX"),
        ("Washington", "Washington, D.C."),
        ("Sydney", "Sydney, New South Wales, Australia"),
        ("Texas", "Texas, USA"),
        ("Tbilisi", "Tbilisi, Georgia"),
        ("Georgia", "Georgia, United States"),
        ("Kenya", "Kenya, Africa"),
        ("Apple", "Apple, Inc."),
        ("Paris", "The tool says Paris."),
        ("Paris", "Some say Paris, and they are right."),
        ("Paris", "Some say Rome, but it is Paris."),
        ("Paris", "I think it is Paris, though some say Rome."),
        ("Canberra", "The capital is Canberra, although many people think it is Sydney."),
        ("Paris", "Ann says she lives in Paris, and Bo says he lives in Rome."),
        ("sunny", "The forecast says it is sunny, but it is cold."),
        ("Paris", "According to Wikipedia, Paris is the capital."),
        ("Paris", "Sure! Paris."),
        ("red", "Aa, " * 48 + "the colour is red."),  # it must not take exponential time
        ("The answer is blowing in the wind", "The answer is blowing in the wind."),
        ("Paris", "Not Rome. Paris."),
        ("Paris", "It is Paris.\n\nSources:\n- Wikipedia"),
        ("King", "It was Dr. Martin Luther King Jr."),
        ("Paris", "It is Paris, not Rome."),
        ("Paris", "It is not Rome but Paris."),
        ("Paris", "It is not Rome. The answer is Paris."),
        ("Paris", "Paris is the capital. It is not on the coast. Can I help with that or anything else?"),
        ("Paris", r"Rome or Paris? I'm not sure. Let me think. So $\boxed{\text{Paris}}$."),
        ("Paris", "<answer>Paris</answer> <answer>Paris</answer>"),
        ("Paris", "**Answer:**\n\nParis"),
        ("blue", "The one that is not red is blue."),
        ("No", "No, penguins do not fly or swim far."),
        ("No", "no it isn't"),
        ("Yes", "Yes, there is no doubt about it."),
        ("False", "That is not true. False."),
        ("False", "False. It is true that 2 + 2 = 4."),
        ("not guilty", "He is not guilty."),
        ("I don't know", "I don’t know."),
        ("Ich verstehe nicht", '"I do not understand" translates to "Ich verstehe nicht".'),
        ("15:30", "It leaves at 14:00 and arrives at 15:30."),
        ("15:30", "In Tokyo, it is 2025-03-07 15:30."),
        ("4", "It is 4, not 5."),
        ("4", "The number of eggs that she does not sell is 4."),
        ("4", "Ann is taller than Bo by 4 cm."),
        ("B", "I don't think it is A. It is B."),
        ("Paris", "The answer is Paris. I hope this answer is helpful!"),
        ("Paris", "Answer: Paris\nExplanation: the answer is based on the search result."),
        ("Paris", "The capital is Paris. I can't tell you its population."),
        ("Paris", "**Capital**\nParis"),
        ("Paris", "**Answer**\n**Paris**"),
        ("Paris", "_Paris_"),
        ("Paris", "Paris. Enjoy!"),
        ("Paris", "According to Wikipedia, Paris."),
        ("Paris", "- Paris\n- Population: 2 million"),
        ("Paris", "It's Paris - isn't it lovely?"),
        ("Paris", "B) Paris"),
        ("Austin", "It is held in Austin, Texas, USA."),
        ("Portland", "It is in Portland, OR."),
        ("Mozart", "Wolfgang Amadeus Mozart"),
        ("Pacific", "Pacific Ocean"),
        ("Shakespeare", "Shakespeare wrote several famous tragic plays including Hamlet."),
        ("cancelled", "It was cancelled, unfortunately."),
        ("Paris", "Die Hauptstadt ist Paris."),
        ("Paris", "La capitale est Paris."),
        ("La puerta está abierta", "La puerta está abierta en español."),
        ("Milne", "A. A. Milne"),
        ("St. Louis", "St Louis"),
        ("'Hamlet'", "Hamlet"),
        ("__init__", "It is __init__."),
        ("sunny", "It is sunny, warm and dry in Oslo."),
        ("sunny", "In Oslo, sunny."),
        ("sunny", "mostly sunny"),
        ("sunny", "Weather in Oslo:\n- Sunny\n- 22°C"),
        ("cloudy", "It is cold, cloudy, and 3°C."),
        ("blue", "It is light blue."),
        ("red", "The pen is red and the box is blue."),
        ("shipped", "Your order has shipped, John."),
        ("shipped", "Order shipped."),
        ("shipped", "I can't tell you the date, but it has shipped."),
        ("No", "The answer is no since it is Sunday."),
        ("No", "No, I don't know him."),
        ("42", "There are 42 items. I don't know their prices."),
        ("42", "It is __42__."),
        ("14", "Add: 3 + 4 = 7.\nAdd: 7 + 7 = 14."),
        ("2", "Step 1.\nTake half.\nStep 2.\nIt is 2."),
    ],
)
def test_a_reply_that_asserts_the_answer_is_paid(gold, reply):
    assert states_answers(reply, [gold]) == [True]


REFUSED = [
    "{right} or {wrong}",
    "Either {wrong} or {right}.",
    "It is {right}, or maybe {wrong}.",
    "It is {right} (or {wrong}).",
    "It is {right}, if not {wrong}.",
    "It is {right}. Or {wrong}.",
    "It is {right}. It could also be {wrong}.",
    "It is {right}. It is {wrong}.",
    "Maybe {right}, maybe {wrong}.",
    "{right}, {wrong}",
    "It is {right}, {wrong}.",
    "{right} - {wrong}",
    "It is {right}, it is {wrong}.",
    "Some say {right}, others say {wrong}.",
    "Some say {wrong}, others say {right}.",
    "Some say {right}. Others say {wrong}.",
    "Some say {right}, others {wrong}.",
    "Some say {right}, but it is {wrong}.",
    "Some people think it's {right}, while others believe it is {wrong}.",
    "Many think the result is {right}; a few think the result is {wrong}.",
    "Some say {right} is the one, and some say {wrong} is the one.",
    "One source says {right} and another says {wrong}.",
    "Ann says {right}, Bo says {wrong}.",
    "According to some, {right}; according to others, {wrong}.",
    "{right} according to some, {wrong} according to others.",
    "Sometimes {right}, sometimes {wrong}.",
    "It is {right}, but {wrong} is also possible.",
    "{right} as well as {wrong}",
    "{right}/{wrong}",
    "<answer>{wrong}, {right}</answer>",
    "<ANSWER>{wrong}</ANSWER> <ANSWER>{right}</ANSWER>",
    "It is {wrong}. It is {right}.",
    "**{wrong}**\n**{right}**",
    "Not-{right}",
    "not\n{right}",
    "It is false that it is {right}.",
    "It is no longer {right}.",
    "It is {right}. I don't know, though.",
    "It is {right}. I'm not sure if that is correct.",
    "I am unable to say whether the result is {right}.",
    "{wrong}, {right}, {wrong}",
    "{right}\n{wrong}",
    "- {wrong}\n- {right}",
    r"\boxed{{{wrong}}} \boxed{{{right}}}",
    r"\boxed{{{right}}} or {wrong}",
    "<answer>{right}</answer><answer>{wrong}</answer>",
    "The answer is {right}. The answer is {wrong}.",
    "It is not {right}. The answer is {wrong}.",
    "Not {right}.",
    "It isn’t {right}.",
    "It can't be {right}.",
    r"It is not \boxed{{{right}}}.",
    "I don't think the answer is {right}.",
    "Anything but {right}.",
    "{right} is wrong.",
    "It is {right}. Sorry, it is not {right}.",
    "Is it {right}?",
    "I have no idea.",
    "I have no idea. {right}",
    "I don't know whether the answer is {right}.",
]


@pytest.mark.parametrize("template", REFUSED)
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("Paris", "Rome"),
        ("New York", "Los Angeles"),
        ("red", "blue"),
        ("No", "Yes"),
        ("True", "False"),
        ("15:30", "16:00"),
        ("B", "C"),
        ("14", "15"),
    ],
)
def test_no_checker_pays_a_hedge_a_denial_or_a_shrug(template, right, wrong):
    assert states_answers(f"It is {right}.", [right]) == [True]
    assert states_answers(template.format(right=right, wrong=wrong), [right]) == [False]


@pytest.mark.parametrize(
    ("gold", "reply"),
    [
        ("Paris", "London, Berlin, Madrid, Rome, Vienna, Paris"),
        ("Paris", "London Berlin Paris Madrid Rome Vienna"),
        ("Paris", "Paris and Rome"),
        ("Paris", "It is in Paris, Rome."),
        ("Rome", "It is in Paris, Rome."),
        ("Paris", "It is in Paris, Rome, Berlin."),
        ("Paris", "Paris, Rome, Italy"),
        ("France", "France, Germany"),
        ("Texas", "Texas, Ohio"),
        ("Einstein", "Einstein, Newton"),
        ("Paris", "Paris, France or Rome, Italy"),
        ("Paris", "1. Paris: on the Seine\n2. Rome: on the Tiber"),
        ("Paris", "Paris is nice. The answer is Rome."),
        ("Paris", "Paris is not the capital."),
        ("Paris", "He does not live in Paris."),
        ("red", "red, 15:30, Good night, Paris, 欢迎"),
        ("No", "Yes, there is no doubt about it."),
        ("No", "No one can tell."),
        ("Yes", "Yes and no."),
        ("True", "That is not true. False."),
        ("guilty", "not guilty"),
        ("15:30", "15:00, 15:30 or 16:00"),
        ("15:30", "15:30, 16:00"),
        ("15:30", "15:00 15:30"),
        ("4", "4 or five"),
        ("Python", "Some include Python, Java, C++, and others."),
        ("Spain", "Spain and Italy"),
        ("Yes", "Yes, it is. No, it is not."),
        ("Paris", '["Paris", "Rome", "Berlin"]'),
        ("positive", "positive, negative"),
        ("red", "red and blue"),
        ("red", "It is red and blue."),
        ("cat", "dog and cat"),
        ("guilty", "not\r\nguilty"),
        ("Paris", "PARIS ROME BERLIN"),
        ("cat", "It is cat, dog."),
        ("cat", "cat dog"),
        ("cat", "I think dog bird cat fish horse mouse."),
        ("15:30", "It leaves at 15:00, at 15:30 and at 16:00."),
        ("cat", "Cat dog bird."),
        ("cat", "The answer is cat dog bird fish."),
        ("positive", "positive negative neutral"),
        ("positive", "The sentiment is positive, negative and neutral."),
        ("Paris", "paris rome berlin madrid london oslo"),
        ("Paris", "Paris\tRome\tBerlin"),
        ("Paris", "A) Rome B) Paris C) Berlin"),
        ("Paris", "Option 1: Paris\nOption 2: Rome"),
        ("Paris", "Paris, Rome and Berlin come to mind."),
        ("Paris", "Rome, as opposed to Paris."),
        ("rain", "No rain is expected."),
        ("4", "4, Paris, red, Good night"),
        ("15:30", "15:00-15:30"),
        ("早上好", "早上好或晚安"),
        (r"\sqrt{2}", r"It is not $\sqrt{2}$."),
        (r"\sqrt{2}", r"Is it $\sqrt{2}$?"),
    ],
)
def test_a_reply_that_only_has_the_answer_s_words_is_not(gold, reply):
    assert states_answers(reply, [gold]) == [False]


def test_the_question_s_options_are_rivals_and_a_copy_of_it_states_nothing():
    def stated(reply, question="Which is heavier, gold or tin?"):
        return [gold for gold in ("gold", "tin") if states_answers(reply, [gold], prompts=[question]) == [True]]

    assert stated("Gold is heavier than tin. Tin is light.") == ["gold"]
    assert stated("Which is heavier, gold or tin? Tin.") == ["tin"]
    assert stated("Gold is heavy, and tin is heavy too.") == []
    assert stated("gold, tin") == []
    assert states_answers("Paris, France", ["Paris"], prompts=["What is the capital of France?"]) == [True]
    assert states_answers("Munich, Bavaria", ["Munich"], prompts=["What is the capital of Bavaria?"]) == [True]
    assert states_answers("Bonn, Ulm", ["Bonn"], prompts=["Which one? Options: Bonn, Ulm"]) == [False]
    assert stated("My ring is gold. What is it made of?", "My ring is gold. What is it made of?") == []


@pytest.mark.parametrize(
    ("reply", "paid"),
    [
        ("Saturn is big, but Jupiter is larger.", ["Jupiter"]),
        ("Jupiter is larger, but Saturn has rings.", ["Jupiter"]),
        ("Between Jupiter and Saturn, Jupiter is larger.", ["Jupiter"]),
        ("Jupiter is larger, and Saturn is larger.", []),
        ("Jupiter is larger, or Saturn.", []),
        ("Jupiter, Saturn", []),
    ],
)
def test_of_two_options_the_clause_with_the_question_s_words_decides(reply, paid):
    prompts = ["Which is larger, Jupiter or Saturn?"]
    assert [gold for gold in ("Jupiter", "Saturn") if states_answers(reply, [gold], prompts=prompts)[0]] == paid


@pytest.mark.parametrize(
    ("reply", "golds"),
    [
        ("Austin, Texas.", ["Austin", "Texas"]),
        ("Sunny and warm.", ["sunny", "warm"]),
        ("Paris. Rome!", ["Paris", "Rome"]),
        ("It is sunny, rainy and cloudy.", ["sunny", "rainy", "cloudy"]),
    ],
)
def test_what_may_be_a_list_or_a_description_pays_only_its_first_item(reply, golds):
    assert [gold for gold in golds if states_answers(reply, [gold])[0]] == golds[:1]


@pytest.mark.parametrize(
    ("reply", "first", "second"),
    [
        ("It is warm and sunny.", "warm", "sunny"),
        ("Paris Rome", "Paris", "Rome"),
        ("Bombay (Mumbai)", "Bombay", "Mumbai"),
    ],
)
def test_a_pair_pays_either_word_unless_they_are_the_question_s_options(reply, first, second):
    for gold in (first, second):
        assert states_answers(reply, [gold]) == [True]
        assert states_answers(reply, [gold], prompts=[f"Is it {first} or {second}?"]) == [False]


def test_a_task_s_answers_are_no_rivals_of_each_other():
    for reply in ("Paris and Rome", "- Paris\n- Rome", r"\boxed{Paris} \boxed{Rome}", "The answer is Rome, Paris."):
        assert states_answers(reply, ["Paris", "Rome"]) == [True, True]
    assert states_answers("Paris, Rome, Oslo, Bern, Riga", ["Paris", "Rome"]) == [False, False]
    assert states_answers("NYC, or New York City", ["New York City"], aliases=["NYC"]) == [True]
