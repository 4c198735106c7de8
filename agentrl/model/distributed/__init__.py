"""The processes of a run: ranks, FSDP, Ray, and stopping together."""
