def low_ids(episode):
    return sum(0.99**token for token in episode.turns[0].output_ids) / 60
