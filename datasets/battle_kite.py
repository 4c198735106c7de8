def act(allies, enemies):
    def room(spot):
        edge = min(spot.x, spot.y, 32 - spot.x, 32 - spot.y)
        return sum(-1 / (0.1 + distance(spot, e)) for e in enemies) - 1 / max(edge - 1, 0.01) ** 2

    def order(ally):
        near = [e for e in enemies if distance(ally, e) < ally.range]
        if near and (ally.cooldown > 0.3 or any(distance(ally, e) < 2.5 for e in near)):
            return max(MOVES, key=lambda move: room(ahead(ally, move)))
        return min(near or enemies, key=lambda e: (e.health, distance(ally, e)))

    return [order(ally) for ally in allies]
