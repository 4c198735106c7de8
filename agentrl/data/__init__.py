"""From the user's files, in any known format, to tasks.

`tasks.read_tasks` takes each row through three steps:

1. `rows` reads it from JSON, JSONL, CSV, Parquet or the hub. If the file is an agent's log, `logs` makes a row of each
   conversation.
2. `conversion` rewrites it as a native row. `formats` knows the layouts (OpenAI, ShareGPT, xLAM, verl, ...), `messages`
   the kinds of message, and `answer_columns` where the answer may stand.
3. `native` checks the native row, and makes the `Task`.

`summary` then tells the user what was understood.
"""
