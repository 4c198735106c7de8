"""The process that holds all sessions of one MCP server, each on a thread of its own. Its messages:

    first:  {"id", "source", "timeout", "workers"}  ->  {"id", "tools", "instructions"} or {"id", "error"}
    then:   {"id", "session", "name", "arguments"}  ->  {"id", "result"} or {"id", "error", "undelivered"}
            {"session"}                                 begins that session anew, and has no response

The tools are listed in session 0. A session's requests are served in order.
"""

import contextlib
import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.system.workers import ParentPipe
from agentrl.tools.mcp_client import Connection, ServerDown, open_portal
from agentrl.tools.worker import run_call


def main() -> None:
    parent = ParentPipe(quiet=True)
    setup = next(parent)
    source = setup["source"]
    starts = threading.Semaphore(os.cpu_count() or 1)  # more at once would only slow each other, and the sampling
    calls = threading.Semaphore(setup["workers"])

    def serve(connection: Connection, request: Json) -> None:
        if "name" not in request:
            connection.close()
            with contextlib.suppress(ServerDown):  # the first call tries again
                connection.open()
            return
        response = run_call(functools.partial(connection.call, request["name"]), request["arguments"])
        parent.send({"id": request["id"], **response})

    with contextlib.ExitStack() as stack:
        try:
            portal = stack.enter_context(open_portal(source["where"]))
            connect = functools.partial(Connection, portal, source, setup["timeout"], starts, calls)
            sessions = {0: (connect(), ThreadPoolExecutor(1))}
            parent.send({"id": setup["id"], **sessions[0][0].describe()})
        except InputError as error:
            parent.send({"id": setup["id"], "error": str(error)})
            return

        for request in parent:
            if request["session"] not in sessions:
                sessions[request["session"]] = (connect(), ThreadPoolExecutor(1))
            connection, thread = sessions[request["session"]]
            thread.submit(serve, connection, request)


if __name__ == "__main__":
    main()
