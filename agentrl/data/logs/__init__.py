"""From an agent's logs to one row for each conversation.

1. A layout's reader turns each record into `entries`: requests with their replies, whole runs, and scores. `gateways`,
   `opentelemetry` and `langfuse` know the layouts, and `bodies` the three APIs.
2. `joining` finds the requests that belong together, and leaves out retries and what `scores` marks as failed.
3. `reading` recognises a log, writes the rows, and tells the user what was left out.

A row is built from messages, tools and a score. Nothing else of a record is copied, so no header or key can be.
"""
