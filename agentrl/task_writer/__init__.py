"""agentrl tasks: a model writes tasks for tools that have none.

A task is made backwards, so that even a weak writer gives true ones. `explorer` makes a chain of real calls, in which
one result's value (`facts`) is the next call's argument (`knowledge`). `plans` finds what can be asked for with those
calls, and drafts it. The `writer` puts that in a user's words, `wording` checks that they say the same, and `trials`
plays the task. `run` does this in rounds, for the tools that `access` allows, and `files` keeps the rows.
"""
