# Text to SQL on the built-in databases. For Spider or BIRD, see docs/how-to/text-to-sql.md.
env: sql
rollout: {concurrency: 128}
