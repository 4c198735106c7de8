# TextArena's number guessing, over a range in which a small model wins now and then.
env: text_game
env_args:
  game: GuessTheNumber-v0
  config: {min_number: 1, max_number: 7, max_turns: 3}
steps: 10
batch: 8
rollout: {turns: 6}  # each of the three guesses may follow an invalid move
