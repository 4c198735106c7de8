"""Ray as a launcher: each worker of Ray Train starts one rank, as torchrun would.

`launcher` runs in the user's command, `worker` on the nodes, and `relay` is the actor between them. `job`, `rank` and
`relay` do not import Ray.
"""
