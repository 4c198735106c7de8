"""Tool plugins: loading, argument checks and execution.

`plugins.open_tools` is the way in. It finds where tools are defined (`sources`), answers mock tools itself (`mocks`),
and runs all others in worker processes, which load Python functions (`pool`, `worker`, `functions`) or hold the
sessions of an MCP server (`mcp_servers`, `mcp_worker`, `mcp_client`). Functions that Python hands in run
`in_process`. `calls.run_calls` then checks a reply's calls (`schemas`) and runs them.
"""
