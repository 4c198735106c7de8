"""The checker `text`: whether a reply asserts a phrase where it first names it, and offers no other in its place."""

import itertools
import re
from collections.abc import Sequence

from agentrl.chat.latex import find_boxes
from agentrl.data.dates import other_spellings
from agentrl.rollout.rewards.lists import lists_words
from agentrl.rollout.rewards.prose import (
    ANSWER_MARKER,
    FUNCTION_WORDS,
    HEDGE,
    is_asked,
    is_denied,
    is_rejected,
    normalize,
    without_text_commands,
    words_in,
)
from agentrl.rollout.rewards.regions import may_lie_in

# Each mention of an answer is replaced with a mark, so that its own words are never read as a negation or a list.
_THIS = "\ue000"
_OTHER_ANSWER = "\ue001"
_PLAIN_MARKS = str.maketrans("“”‐–", '""--', f"`{_THIS}{_OTHER_ANSWER}")

_LETTER = r"[^\W\u2e80-\ud7ff]"  # but no Chinese one, since its words have no spaces between them
_INSIDE_WORD = rf"(?<={_LETTER}){_LETTER}"
_INSIDE_NUMBER = r"(?<=\d[.,])\d|(?<=\d)[.,]\d|(?<=(?<![\w ])-)\d(?!\d?:)|(?<= -)\d(?!\d?:)"
_EDGE = rf"(?!{_INSIDE_WORD}|{_INSIDE_NUMBER})"
_NEXT_CLAUSE = r"(?:i|it|he|she|we|you|they|that|this|there|the|because|since|as|given|for|and|but|or|is)\b"
_NO_NOUN_FOLLOWS = rf"(?! (?!{_NEXT_CLAUSE})\w|-\w)"  # "no idea"
_OPPOSITES = {"yes": ("no",), "no": ("yes",), "true": ("false",), "false": ("true",)}
# Unlike "sunny and warm", two of these side by side are two guesses.
_USUAL_OPTIONS = (
    ("positive", "negative", "neutral"),
    ("red", "orange", "yellow", "green", "blue", "purple", "pink", "brown", "black", "white", "grey", "gray"),
)

_SENTENCE_GAP = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Dr|Mr|Ms|St)\.)[\"')]?\s+|(?<=。)|\n")
_BULLET = re.compile(r"^ ?(?:[-*•]|\d{1,2}[.)]) +", re.MULTILINE)
_LABEL = re.compile(r"(?<!\S)(?:(?:option|choice|guess) (\w):|\(?([a-j1-9])[.)]) (?!\w\.)", re.IGNORECASE)
_HEADING = re.compile(rf"^(?:#+ [^\n{_THIS}]++|\*\*[^*\n{_THIS}]++\*\*)\n(?!\s*+(?:#|\*\*))", re.MULTILINE)
_CLAUSE_GAP = re.compile(r"[,;:] | (?:but|while|whereas) ")
_OPENING_PHRASE = re.compile(r"\A(?:In|On|At|For|From|After|As|According to|Based on) [^,]++, \Z")
_OR = r"(?:\b(?:or|vs|versus|if not)\b|或)"
_OR_BEFORE = re.compile(rf"(?<!{_THIS} ){_OR}(?:\W+\w+){{0,2}}?\W*\Z", re.IGNORECASE)
_OR_AFTER = re.compile(rf"(?:\W+\w+){{0,2}}?\W*{_OR}(?!\W*+(?:{_THIS}|\Z))", re.IGNORECASE)
_OPTIONS = re.compile(rf"(?:\b\w++,? or )?{_THIS}(?:, \w++){{0,9}},? or \w+|\b\w++,? or {_THIS}")
_SEPARATOR = r"[\"'*]?(?: ?[,;/|&、] ?(?:and )?| and | - )[\"'*]?"
_END_OF_LIST = r"[\"'*)\]}]*(?:[.!?。]|\Z)| are\b| \("
_FILLER = r"(?i:yes|no|not|sure|ok|okay|well|so|too|hmm|thanks|hello|hi|done|correct|jr|sr|inc|ltd|llc|phd|answer"
_FILLER += r"|result|however|therefore|(?:current|actual|certain|obvious|probab|definite|clear|final)ly)\b"
_CAPITALISED = rf"(?!{_FILLER})[A-ZÀ-ÞА-Я][\w'+#-]++"
_CONTENT_WORD = rf"(?!{_FILLER}|\w{{6,}}ly\b|(?i:{'|'.join(sorted(FUNCTION_WORDS))})\b)[^\W\d][\w'-]*+"
_PLAIN_WORD = rf"(?=[a-z]{{3,}}+\b){_CONTENT_WORD}"
_ANYTHING_SHORT = r"[\w:.'-]++(?: (?!and\b)[\w:.'-]++){0,3}"
_HEDGE = rf"(?i:{HEDGE.pattern}|\bno,)"
_SECOND_THOUGHT = rf"[.,;:!?(\n] ?(?:\w++ ){{0,2}}{_HEDGE},?(?: (?:it's|it|is|be|also|even)\b| {_HEDGE}){{0,4}}"
_SAYS = r"(?:say|said|think|thought|believe|claim|argue|suggest|insist|guess|report|prefer|pick|choose|go with)s?"
_VAGUE = r"(?:some|others?|another|many|a few|one)"
_ITS = r"(?: (?:that|it's|it|is|was|would|be|the|an?)\b){0,4}"
# What introduces somebody's view, as opposed to the reply's own
_VIEW = (
    rf"(?i:\b{_VAGUE}(?: \w++){{0,2}} {_SAYS}(?: [\w']++){{0,6}}?|(?<!\bI )(?<!\bwe )\b{_SAYS}{_ITS}"
    rf"|\b(?:(?:for|to) {_VAGUE}|according to \w++|others|sometimes|other times|one hand|the other(?: hand)?)"
    rf"[,:]?{_ITS}) [\"']?"
)
_VIEW_AFTER = rf"(?i:,? (?:according to|say|for) {_VAGUE}\b)"
_ALSO_POSSIBLE = r"(?: is| would be| seems)(?: also| equally)? (?:possible|plausible|an? (?:possibility|option)\b)"
_MANY = 4  # with so many beside it, the answer is in a list, whatever they are
_WINDOW_CHARS = 200


def states_phrase(text: str, forms: Sequence[str], others: Sequence[str] = (), prompt: str = "") -> bool:
    """Whether the text states the answer that has these forms. `others` are the task's other answers."""
    is_question = any(form.endswith("?") for form in forms)
    forms = [spelling for form in map(_plain_answer, forms) for spelling in (form, *other_spellings(form))]
    answer = _pattern(forms)
    text = _plain(text)
    written = answer.search(text)
    text = _labels_as_bullets(_HEADING.sub("", answer.sub(_THIS, text))).replace("**", "")
    text, claims = _claims(text, from_first=not others)
    wrong_claims = {claim for claim in claims if _THIS not in claim}
    if not written or _THIS not in text or len(wrong_claims) > len(others):
        return False
    if others:
        text = _pattern([_plain_answer(other) for other in others]).sub(_OTHER_ANSWER, text)
        text = re.sub(_SEPARATOR + _OTHER_ANSWER, "", text)  # so that a list goes on past them

    rivals = _OPPOSITES.get(forms[0].casefold()) or _alternatives(_plain(prompt), answer)
    if rivals and forms[0].casefold() not in _OPPOSITES:
        text = _to_deciding_clause(text, _pattern(rivals), words_in(prompt) - words_in(" ".join(rivals)))

    place = text.index(_THIS)
    if is_denied(text, place, place + 1) or (is_asked(text, place + 1) and not is_question):
        return False
    if forms[0].islower() and re.search(r"\b[Nn]o \Z", text[:place][-4:]):  # "no rain"
        return False
    if any(is_rejected(text, *mention.span()) for mention in re.finditer(_THIS, text)):
        return False
    if rivals and _asserts_first(text, _pattern(rivals)):
        return False
    like = _like(written[0], forms[0])
    return not _is_listed(text, like, written[0], forms[0], prompt) and not _has_other_guess(text, like, written[0])


def _plain(text: str) -> str:
    """Without LaTeX's and Markdown's marks, but for those around a whole line, which may be a heading."""
    lines = without_text_commands(text).translate(_PLAIN_MARKS).split("\n")
    return "\n".join(line if re.fullmatch(r"\*\*[^*]+\*\*", line) else line.replace("**", "") for line in lines)


def _plain_answer(answer: str) -> str:
    """Without the marks that end or quote it."""
    answer = _plain(normalize(answer)).replace("**", "")
    return re.sub(r"\A'(.+)'\Z", r"\1", answer).strip('"').rstrip(".,;!?。").strip('" ') or answer


def _labels_as_bullets(text: str) -> str:
    """Puts each item of "A) Rome B) Paris" on a line of its own."""
    labels = "".join(label[1] or label[2] for label in _LABEL.finditer(text)).casefold()
    return _LABEL.sub("\n- ", text) if "ab" in labels or "12" in labels else text


def _pattern(phrases: Sequence[str]) -> re.Pattern[str]:
    """Finds any of the phrases as whole words, in any case and spacing."""
    choices = []
    for phrase in sorted(phrases, key=len, reverse=True):
        words = r"\s+".join(map(re.escape, phrase.split())) or "(?!)"
        words = re.sub(r"(?<=[A-Za-z])\\\.(?=\\s)", r"\\.?", words)  # St. Louis, or St Louis
        choices.append(words + _NO_NOUN_FOLLOWS if phrase.casefold() == "no" else words)
    return re.compile(rf"{_EDGE}(?:{'|'.join(choices)}){_EDGE}", re.IGNORECASE)


def _claims(text: str, from_first: bool) -> tuple[str, list[str]]:
    """What the reply puts in boxes, or else announces with "The answer is", and the text without the boxes' marks.

    With `from_first`, the text loses the working that comes before the first claim.
    """
    boxes = [box for box in find_boxes(text) if box.content]
    if boxes:
        contents = [box.content for box in boxes]
        starts = [0, *(box.end for box in boxes)]
        gaps = [text[start : box.start] for start, box in zip(starts, boxes, strict=False)]
        if from_first:
            gaps[0] = _SENTENCE_GAP.split(gaps[0])[-1]
        text = "".join(gap + content for gap, content in zip(gaps, contents, strict=True)) + text[boxes[-1].end :]
        return re.sub(r"\$|\\[()\[\]]", "", text), contents

    before, *announced = ANSWER_MARKER.split(text)
    claims = [_SENTENCE_GAP.split(part.lstrip(" :\n"))[0] for part in announced]
    if claims and from_first:
        text = text[len(before) - len(_SENTENCE_GAP.split(before)[-1]) :]
    return text, claims


def _alternatives(question: str, answer: re.Pattern[str]) -> list[str]:
    """The other options of a question such as "Paris or Rome?", each by one of its words."""
    options = _OPTIONS.search(re.sub(r"\b(?:an?|the|in) ", "", answer.sub(_THIS, question)))
    return [word for word in re.findall(r"\w+", options[0]) if word not in ("or", "not")] if options else []


def _to_deciding_clause(text: str, rival: re.Pattern[str], asked: set[str]) -> str:
    """Where one sentence speaks of several options, only the clause with most of the question's words answers it.

    If that clause has the answer alone, as in "Saturn is big, but Jupiter is larger", the others are left out.
    """
    sentence = next(sentence for sentence in _SENTENCE_GAP.split(text) if _THIS in sentence)
    if not rival.search(sentence) or HEDGE.search(sentence) or sentence.endswith("?"):
        return text
    clauses = [clause for clause in _CLAUSE_GAP.split(sentence) if _THIS in clause or rival.search(clause)]
    counts = [len(words_in(clause) & asked) for clause in clauses]
    most = max(counts)
    best = clauses[counts.index(most)]
    if counts.count(most) > 1 or _THIS not in best:
        return text
    return text.replace(sentence, f"{best}.", 1)


def _asserts_first(text: str, rival: re.Pattern[str]) -> bool:
    """Whether the text asserts the rival before the end of the answer's sentence."""
    end = _SENTENCE_GAP.search(text, text.index(_THIS))
    mentions = rival.finditer(text, 0, end.start() if end else len(text))
    return any(not is_denied(text, *mention.span()) for mention in mentions)


def _like(written: str, answer: str) -> str:
    """A pattern for what looks like the answer: another time for a time, a name for a name, or a word for a word."""
    if answer.casefold() in _OPPOSITES:
        return f"(?i:{_pattern(_OPPOSITES[answer.casefold()]).pattern})"
    if re.search(r"\d", written):
        shapes = {"digits": r"\d++", "letters": r"[^\W\d]++"}
        parts = re.finditer(r"(?P<digits>\d+)|(?P<letters>[^\W\d]+)|.", written, re.DOTALL)
        return "".join(shapes.get(part.lastgroup or "") or re.escape(part[0]) for part in parts)

    more_words = rf"(?: (?!and\b)[\w'-]++){{0,{len(answer.split()) - 1}}}"
    name = rf"{_CAPITALISED}(?:(?: {_CAPITALISED}){{1,3}}|{'' if answer.istitle() else more_words})"
    if written[0].isupper() and answer[0].isupper():
        return name
    if written[0].islower():  # a name is then no rival: "It has shipped, John"
        return rf"(?:\A|(?![A-ZÀ-ÞА-Я])){_CONTENT_WORD}{more_words}"
    return rf"(?:{name}|{_CONTENT_WORD}{more_words})"


def _is_listed(text: str, like: str, written: str, answer: str, prompt: str) -> bool:
    """Whether the answer stands beside an "or", or in a row with its like."""
    place = text.index(_THIS)
    before = _SENTENCE_GAP.split(text[max(0, place - _WINDOW_CHARS) : place])[-1]
    after = _SENTENCE_GAP.split(text[place + 1 : place + _WINDOW_CHARS])[0]
    if answer.casefold() in _OPPOSITES:  # only its opposite is a rival, so a later "or" is about something else
        return bool(re.match(rf"\W*{_OR}", after, re.IGNORECASE) or re.search(rf"[.!\n] ?{like},", text[place:]))
    if _OR_BEFORE.search(before) or _OR_AFTER.match(after):
        return True

    def row(item: str, separator: str, last: str = "(?!)") -> tuple[list[str], list[str]]:
        """The separators of the items before the answer, and after it. A sentence may go on after a `last` item."""
        left = re.search(rf"(?>(?<![\w:]){item}{separator})++\Z", before)
        right = re.match(rf"(?:{separator}{item}(?={separator}|{_END_OF_LIST}))+(?:{separator}{last})?", after)
        left_marks, right_marks = (re.findall(separator, side[0]) if side else [] for side in (left, right))
        return [mark.strip("\"'* ") for mark in left_marks], [mark.strip("\"'* ") for mark in right_marks]

    def count(item: str, separator: str) -> int:
        return sum(map(len, row(item, separator)))

    if count(_ANYTHING_SHORT, _SEPARATOR) >= _MANY or count(_CAPITALISED, " ") >= _MANY - 1:
        return True
    if re.search(r"\d", answer):
        return any(row(like, rf"(?:{_SEPARATOR}(?:at |on )?|[ -])"))
    if lists_words(before, after, written, prompt) or (written.islower() and count(_PLAIN_WORD, " ") > _MANY):
        return True
    for options in _USUAL_OPTIONS:
        if answer.casefold() in options and any(row(f"(?i:{'|'.join(options)})", rf"(?:{_SEPARATOR}| )")):
            return True

    left, right = row(like, _SEPARATOR, last=like)
    if not right and (not left or _OPENING_PHRASE.match(before)):
        return False

    # A few neighbours may only add to the answer. Where just the first of them is paid, a guess gains nothing.
    if answer.islower():  # "It is sunny, warm and dry", "It is warm and sunny"
        is_sentence = FUNCTION_WORDS.intersection(re.findall(r"\w+", f"{before} {after}".casefold())) - {"and"}
        has_and = any("and" in mark for mark in left + right) or re.match(",? and ", after)
        most = 1 if left else 2
        return not has_and or len(left + right) > most or bool(left and not is_sentence)
    if left + right not in ([","], ["-"]) and (left or right != [",", ","]):
        return True
    if right:
        return not _says_where([written, *re.findall(like, after)[: len(right)]], before, prompt)
    pair = re.search(rf"(\b[Ii]n )?({like})\W+{_THIS}\W*\Z", before + _THIS + after)
    return pair is not None and not (pair[1] and may_lie_in(pair[2], written)) and pair[2] not in prompt


def _says_where(names: Sequence[str], before: str, prompt: str) -> bool:
    """Whether the later names only add to the first, as in "Paris, France" and "in Lyon, Rhône, France"."""
    first, *between, last = names
    if between and not before.endswith(("in ", "In ")):
        return all(itertools.starmap(may_lie_in, itertools.pairwise(names)))
    is_given = not between and last in prompt and first not in prompt  # with both, they may be the question's options
    return is_given or may_lie_in(first, last)


def _has_other_guess(text: str, like: str, written: str) -> bool:
    """Whether the answer's like stands alone, in a sentence like the answer's, after a hedge, or as another bullet."""
    bullets = [line[mark.end() :] for line in text.split("\n") if (mark := _BULLET.match(line))]
    own = next((bullet for bullet in bullets if bullet.startswith(_THIS)), "")
    for bullet in bullets if own else ():
        is_detail = (": " in bullet and ": " not in own) or (bullet[:1].isdigit() and not written[0].isdigit())
        if not is_detail and not bullet.startswith((_THIS, _OTHER_ANSWER)):
            return True

    ended = [sentence.strip() for sentence in _SENTENCE_GAP.split(_BULLET.sub("", text))]
    if not any(_THIS in sentence and sentence.endswith("!") for sentence in ended):
        ended = [sentence for sentence in ended if " " in sentence or not sentence.endswith("!")]  # "Enjoy!"
    sentences = list(filter(None, (sentence.strip(" .!?。\"'*") for sentence in ended)))
    place = next(index for index, sentence in enumerate(sentences) if _THIS in sentence)
    lead, _, tail = sentences[place].partition(_THIS)
    neighbours = sentences[max(0, place - 1) : place + 2]
    guesses = [sentence for sentence in neighbours if " " not in sentence or sentence.istitle()]
    for sentence in sentences:
        if sentence.startswith(lead) and sentence.endswith(tail):
            guesses.append(sentence.removeprefix(lead).removesuffix(tail))
    if any(map(re.compile(like).fullmatch, guesses)) or _has_other_view(text, like):
        return True
    return re.search(rf"{_SECOND_THOUGHT} {like}(?! \w)", text[text.index(_THIS) :]) is not None


def _has_other_view(text: str, like: str) -> bool:
    """Whether the answer is one of several views, as in "Some say Paris, others say Rome", or one possibility."""
    place = text.index(_THIS)
    before, after = text[max(0, place - _WINDOW_CHARS) : place], text[place + 1 : place + _WINDOW_CHARS]
    predicate = re.escape(re.split(r"[,;.!?\n]| and | but | while ", after)[0])  # " is the capital"
    other = rf"\b{like}(?=[\"']?(?:{predicate})?(?:[,;.!?)\n]| and | but | while |\Z))"

    if re.search(rf"\b{like}{_ALSO_POSSIBLE}|\A,? (?:as well as|and also) {other}", after):
        return True
    lead = re.escape(_CLAUSE_GAP.split(_SENTENCE_GAP.split(before)[-1])[-1])
    if lead and re.match(rf"{predicate}[,;] (?i:{lead}){other}", after):  # "It is Paris, it is Rome"
        return True
    if not re.search(rf"{_VIEW}\Z", before) and not re.match(_VIEW_AFTER, after):
        return False
    is_vague = re.search(rf"(?i:\b{_VAGUE}\b)[^,;.]*\Z", before)
    if is_vague and re.search(rf"\bbut{_ITS} {other}", after):
        return True
    return re.search(rf"{_VIEW}{other}|\b{like}{_VIEW_AFTER}", f"{before}\n{after}") is not None
