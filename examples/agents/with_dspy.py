"""DSPy. After a reply that it can't read, it asks again for JSON, which begins a new branch."""

import os

import dspy

from .adding import judge

os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or DSPy downloads a list of models
PROGRAM = dspy.Predict("question -> answer: int")


class Policy(dspy.LM):
    supports_response_schema = True  # of a model that it doesn't know, DSPy asks only for any JSON object


def run(task, llm):
    # With its cache, every episode of a task would get the first one's reply.
    model = Policy(f"openai/{llm.model}", api_base=llm.base_url, api_key=llm.api_key, cache=False)
    try:
        with dspy.context(lm=model):
            return judge(PROGRAM(question=task.messages[-1]["content"]).answer, task.answers)
    except dspy.AdapterParseError:  # the model's mistake, from which it can learn
        return judge("", task.answers)
