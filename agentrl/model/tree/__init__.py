"""The token tree, which lets the model compute each distinct prefix once.

The rows of a batch repeat one another: all start with the system prompt, the rollouts of a task share its prompt, and
many share the start of their reply. In a causal model, equal prefixes have equal hidden states. So we merge the rows
into a trie and run the model over the trie's nodes, which gives the same log-probs and gradients from fewer tokens.

Read the files in this order:

- `trie.py` builds the tree and numbers its nodes, so that they can go through the model as one sequence.
- `attention.py` makes each node attend to its ancestors only. `flex.py` does the same in one CUDA kernel.
- `batched.py`, `cascade.py` and `fixed.py` do it for sampling: in few calls, on a CPU, and in CUDA graphs.
- `planning.py` cuts a tree that is too large for one pass into micro-batches.
- `shared_prefix.py` computes the prefix above those micro-batches once, forward and backward.
"""
