"""Which option of a multiple-choice question a reply chooses."""

import re
import string

from agentrl.chat.latex import boxed_contents
from agentrl.rollout.rewards.prose import ANSWER_MARKER, HEDGE, is_asked, is_denied, is_rejected, without_text_commands

_USUAL_LETTERS = "ABCDEFGHIJ"
_LETTER_ANSWER = re.compile(r"\(?[A-Za-j][.)]?|[A-J](?:, ?[A-J])+")
_MARKUP = re.compile(r"[*_`$\"“”]|\\[()\[\]]")
# Not in a word, an abbreviation (e.g.), a compound (X-ray), a contraction (I'm) or a unit (°C).
_LETTER = re.compile(
    r"(?<![A-Za-z0-9°\\À-ɏ])(?<![A-Za-z][-.'’])([A-Za-z])(?![A-Za-z0-9À-ɏ+#]|[-.'’][a-z]|\.[A-Z]\b|-[A-Z][a-z])"
)

# What stands before or after a letter. Each pattern sees only a few characters.
_CONTEXT_CHARS = 48
_LABEL = r"(?:(?:option|choice|letter|answer) )?[(\[']?"
_BEFORE_CHOSEN = re.compile(
    rf"(?:{ANSWER_MARKER.pattern}|\b(?:option|choice|letter|one) is|\bchoice:|\b(?:choose|pick|select|go with)|选)"
    rf"[\s:]{{0,4}}(?:(?:clearly|definitely|probably|likely|therefore|thus|actually) )?{_LABEL}\Z",
    re.IGNORECASE,
)
_AFTER_CHOSEN = re.compile(r"[)\]']? is (?:the )?(?:correct|right|best|answer)\b")
_AFTER_REJECTED = re.compile(
    r"[)\]']? (?:is|are) (?:(?:all|both|also|clearly|just|only|an?) ){0,2}(?:not|wrong|incorrect|false|distractors?)\b"
    r"|[)\]']? (?:is|are|does|do)n['’]t\b|[)\]']? (?:cannot|can['’]t|does not|do not)\b"
)
_BEFORE_NAME = re.compile(
    r"\b(?:vitamin|type|plan|hepatitis|group|class|grade|point|war|figure|table) \Z", re.IGNORECASE
)
_BEFORE_LABELLED = re.compile(r"\b(?:option|choice) \Z", re.IGNORECASE)
_SENTENCE_START = re.compile(r"(?:\A|[.!?:]\s|\n)\s?\Z")
_AFTER_WORD = re.compile(r" (?!(?:is|or|and|nor|because|since|as|seems|looks|fits)\b)[A-Za-z0-9]")  # "a whale", "I do"
_BEFORE_PRONOUN = re.compile(r"\b(?:do|did|am|was|can|would|should|have|you and) \Z")
_AFTER_PRONOUN = re.compile(r", (?!because|since|as )[a-z]{2}|\.\.\.")
_AFTER_ALONE = re.compile(r"[).:\]]|,| ?(?:\n|\Z)| (?:or|and) \(?[a-j]\b")
_AFTER_OPENING = re.compile(r"[).:\]]|, (?:because|since|as)\b| [-–—] | ?\n")
_LISTED = re.compile(r"[\s,;/&()\[\]'-]{0,8}(?:(?:or|and|nor|或|和|、)[\s(]{0,3}(?:option )?)?", re.IGNORECASE)


def read_letters(answer: str) -> set[str]:
    """The letters of an answer such as "B", "(b)", "\\text{(B)}" or "A, C". Empty for any other answer."""
    answer = without_text_commands(answer)
    if not _LETTER_ANSWER.fullmatch(answer):
        return set()
    return set(re.findall("[A-Z]", answer.upper()))


def chosen_letters(text: str, answers: set[str], option_count: int = 0) -> set[str]:
    """The letters that the text offers as its choice. Those that it rejects, and the words "a" and "I", are none.

    Where it announces a choice, other letters count only if they are listed with it, or are offered in its place.
    """
    letters = answers | set(string.ascii_uppercase[:option_count] or _USUAL_LETTERS)
    boxes = boxed_contents(text)
    if boxes:
        text = "".join(f"The answer is {box}.\n" for box in boxes) + text.rpartition(boxes[-1])[2]
    text = _MARKUP.sub("", without_text_commands(text)).strip()

    announced: set[str] = set()
    mentioned: set[str] = set()
    line_labels: set[str] = set()
    for run in _runs(text, letters):
        run_letters = {match[1].upper() for match in run}
        start, end = run[0].start(), run[-1].end()
        before = text[max(0, start - _CONTEXT_CHARS) : start]
        after = text[end : end + _CONTEXT_CHARS]
        if is_rejected(text, start, end):  # it may take back a choice
            announced, mentioned, line_labels = (found - run_letters for found in (announced, mentioned, line_labels))
        if is_denied(text, start, end) or _AFTER_REJECTED.match(after):
            continue
        if run_letters <= answers and is_asked(text, end):
            continue

        is_offered_instead = (announced or line_labels) and HEDGE.search(re.split(r"[.!?\n]", before)[-1])
        if _BEFORE_CHOSEN.search(before) or _AFTER_CHOSEN.match(after) or is_offered_instead:
            announced |= run_letters
            if is_offered_instead:
                announced |= line_labels
        elif _opens_a_line(before, after) and (line_labels or start <= 1):
            line_labels |= run_letters
        else:
            mentioned |= run_letters

    # "B. Whales have lungs, unlike A" opens with its choice. "A. Cod B. Whale" only copies the options.
    if len(line_labels) == 1 and not announced and not _has_further_label(text, mentioned):
        return line_labels
    return announced or line_labels | mentioned


def _runs(text: str, letters: set[str]) -> list[list[re.Match[str]]]:
    """The option letters in the text. Those that are listed together, as in "A, B or C", form a run."""
    runs: list[list[re.Match[str]]] = []
    for match in _LETTER.finditer(text):
        if match[1].upper() not in letters or _is_word(text, match):
            continue
        if runs and _continues_run(text, runs[-1][-1], match):
            runs[-1].append(match)
        else:
            runs.append([match])
    return runs


def _continues_run(text: str, last: re.Match[str], match: re.Match[str]) -> bool:
    between = text[last.end() : match.start()]
    if not _LISTED.fullmatch(between):
        return False
    # In "It is C, B is wrong" and "It is C, and B is wrong", a new clause begins.
    starts_clause = re.match(r"\)?[,;\n]", between) and text.startswith((" is ", ") is "), match.end())
    return not starts_clause or "or" in between


def _is_word(text: str, match: re.Match[str]) -> bool:
    """Whether the letter is the article, the pronoun, a variable, or a part of a name."""
    letter = match[1]
    before = text[max(0, match.start() - _CONTEXT_CHARS) : match.start()]
    if _BEFORE_NAME.search(before):
        return True
    if _BEFORE_LABELLED.search(before):
        return False
    if letter == "I" and not _BEFORE_CHOSEN.search(before):
        is_pronoun = _BEFORE_PRONOUN.search(before) or _AFTER_PRONOUN.match(text, match.end())
        if is_pronoun:
            return True
    if letter.islower():
        if before.endswith(("-", "+", "^", "{")):
            return True
        is_announced = letter != "a" and letter != "i" and _BEFORE_CHOSEN.search(before)
        return not is_announced and not _AFTER_ALONE.match(text, match.end())
    if not _AFTER_WORD.match(text, match.end()):
        return False
    return letter == "I" or (letter == "A" and _SENTENCE_START.search(before) is not None)


def _opens_a_line(before: str, after: str) -> bool:
    line = before.rpartition("\n")[2]
    return line.strip() in ("", "(", "[") and (not after or _AFTER_OPENING.match(after) is not None)


def _has_further_label(text: str, letters: set[str]) -> bool:
    return any(
        re.search(rf"\b{letter}(?:[):]|\.\s\w)|[.!?]\s{letter}\b\W?\Z", text, re.IGNORECASE) for letter in letters
    )
