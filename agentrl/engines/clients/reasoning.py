"""Parts a model's reasoning from what it says, where both come as one text."""

import json
import re

# Each opener with its closer. A template may put the opener in the prompt, so that a reply has only the closer.
THINK_TAGS = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}

_OPENER = re.compile("|".join(map(re.escape, THINK_TAGS)))
_CLOSER = re.compile("|".join(map(re.escape, THINK_TAGS.values())))
_PLAIN_TAG = r"(think|thinking|thoughts?|reasoning|reflection|scratchpad|inner_monologue)>"
_ANY_OPENER = re.compile(f"{_OPENER.pattern}|<{_PLAIN_TAG}", re.IGNORECASE)
_ANY_CLOSER = re.compile(f"{_CLOSER.pattern}|</{_PLAIN_TAG}", re.IGNORECASE)


def split_reasoning(text: str, any_tag: bool = False) -> tuple[str | None, str]:
    """The reasoning, or None, and what is said: all after the last closer, up to an opener that is never closed.

    `any_tag` adds tags such as `<thinking>`. It is not for a model that is evaluated, whose task may ask for those.
    """
    openers, closers = (_ANY_OPENER, _ANY_CLOSER) if any_tag else (_OPENER, _CLOSER)
    ends = [0, *(closer.end() for closer in closers.finditer(text))]
    # A tag inside a JSON reply is only quoted, as by a judge who cites an episode.
    json_start = next((end for end in ends if _is_json_object(text[end:])), None)
    if json_start is None:
        start = ends[-1]
        opener = openers.search(text, start)
        said = text[start : opener.start() if opener else None]
    else:
        start = json_start
        said = text[start:]

    if said == text:
        return None, text
    thoughts = text[:start] + text[start + len(said) :]
    return openers.sub("", closers.sub("\n", thoughts)).strip(), said


def trailing_opener(prompt: str) -> str:
    """The opener with which a prompt ends, or ""."""
    return next((opener for opener in THINK_TAGS if prompt.rstrip().endswith(opener)), "")


def _is_json_object(text: str) -> bool:
    """It may stand in a code block."""
    try:
        return isinstance(json.loads(text.strip().strip("`").removeprefix("json")), dict)
    except (ValueError, RecursionError):
        return False
