"""A server for the Tinker and MinT clients.

A request passes the key check (`app`), is parsed (`routes`, `messages`, `protobuf`) and checked (`operations`), and
gets a request id at once. Its work waits in a queue for the one thread that touches the model (`worker`), and the
client polls for the result. `sessions` holds what belongs to each client, and `store` the saved weights.
"""
