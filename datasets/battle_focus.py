def act(allies, enemies):
    target = min(enemies, key=lambda e: (e.health, distance(e, allies[0])))
    return [target for ally in allies]
