"""One of TextArena's games for a single player. Only a win is paid."""

import contextlib
import difflib
import inspect
import pkgutil
import random
import sys
from collections.abc import Iterator
from typing import Any

from agentrl import Environment, Episode, Observation, Reply, Step, Task

try:
    import textarena
    from textarena.envs.registration import ENV_REGISTRY
except ModuleNotFoundError:
    raise ModuleNotFoundError('TextArena is missing. In agentrl\'s folder: pip install ".[textarena]"') from None

FIRST_SEEDS = {"train": 0, "heldout": 1_000_000_000}
PLAYER = 0
# A win scores 1, but for these games. Set has only points.
WINNING_SCORES = {"Klondike": 52, "Set": None}

Json = dict[str, Any]


def forfeit(episode: Episode) -> float:
    """A reward term: -0.5 if invalid moves ended the game. It gives a weak model a start."""
    return -0.5 if episode.state.get("invalid_move") else 0.0


def check_game(game: str, config: Json) -> None:
    """Raises ValueError unless TextArena has the game, and its constructor takes the config."""
    games = [name.removesuffix("-raw") for name in ENV_REGISTRY if name.endswith("-raw")]
    if game not in games:
        closest = ", ".join(difflib.get_close_matches(game, games, cutoff=0))
        raise ValueError(f"TextArena has no game {game}. The closest are: {closest}")
    if not config:
        return

    signature = inspect.signature(pkgutil.resolve_name(ENV_REGISTRY[f"{game}-raw"].entry_point))
    try:
        signature.bind_partial(**config)
    except TypeError as error:
        raise ValueError(
            f"the config does not fit {game}: it {error} (--env_args.config replaces a recipe's). "
            f"It takes: {', '.join(signature.parameters)}"
        ) from None


class TextGame(Environment):
    """A task is a `seed`. The methods are async so that no two games run at once: all draw on the global `random`."""

    rewards = ("success", forfeit, "unfinished")

    def __init__(
        self,
        tools: Any = (),
        *,
        game: str = "GuessTheNumber-v0",
        config: Json | None = None,
        train_tasks: int = 1000,
        heldout_tasks: int = 100,
    ) -> None:
        check_game(game, config or {})
        self.winning_score = WINNING_SCORES.get(game.partition("-")[0], 1)
        if self.winning_score is None:
            raise ValueError(f"{game} can't be won, since it only counts points")
        if min(train_tasks, heldout_tasks) < 1:
            raise ValueError("train_tasks and heldout_tasks must be at least 1")
        self.name = game
        self.config = config or {}
        self.sizes = {"train": train_tasks, "heldout": heldout_tasks}
        self.random_state: tuple[Any, ...] = ()
        self.state: Json = {}  # once the game is over: its score, the reason, and whether a move was invalid

    def load_tasks(self, split: str) -> Iterator[Json]:
        if split not in FIRST_SEEDS:
            raise ValueError(f"the splits are train and heldout, not {split}")
        for seed in range(FIRST_SEEDS[split], FIRST_SEEDS[split] + self.sizes[split]):
            yield {"id": f"{self.name}-{seed}", "prompt": f"{self.name}, seed {seed}", "seed": seed}

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        """Lends the global generator this game's state, so that its draws depend on nothing but its seed."""
        outer_state = random.getstate()
        random.setstate(self.random_state)
        try:
            with contextlib.redirect_stdout(sys.stderr):  # some games print
                yield
        finally:
            self.random_state = random.getstate()
            random.setstate(outer_state)

    async def reset(self, task: Task) -> Observation:
        seed = task.extra.get("seed")
        if type(seed) is not int:
            raise ValueError('a task needs a whole number as its "seed"')
        self.random_state = random.Random(seed).getstate()
        with self._isolated():
            # The other variants repeat the whole history in each observation.
            game = textarena.make(f"{self.name}-raw", **self.config)
            self.game = textarena.wrappers.ActionFormattingWrapper(game)
            try:
                self.game.reset(num_players=1, seed=seed)
            except AssertionError as error:
                raise ValueError(f"{self.name} does not start with one player: {error}") from None
            return Observation([self._news()], state=self.state)

    async def step(self, reply: Reply) -> Step:
        with self._isolated():
            done, _ = self.game.step(reply.content)
            if not done:
                return Step([self._news()])
            scores, details = self.game.close()
        score = scores[PLAYER]
        self.state["score"] = 0.0 if isinstance(score, str) else float(score)  # some games swap score and reason
        self.state["reason"] = details[PLAYER].get("reason") or ""
        self.state["invalid_move"] = details[PLAYER]["invalid_move"]
        return Step(done=True)

    def _news(self) -> Json:
        """What the game has said since the last move."""
        _, messages = self.game.get_observation()
        # Some games record the player's move with its fields mixed up, so that its text is a number.
        texts = [text for sender, text, _ in messages if sender != PLAYER and isinstance(text, str)]
        return {"role": "user", "content": "\n".join(texts) or "Your move."}

    def succeeded(self, episode: Episode) -> bool:
        """A game that ends by invalid moves or at its limit scores its progress, which can be 1 without a win."""
        if not self.state or self.state["invalid_move"] or "limit" in self.state["reason"].lower():
            return False
        return self.state["score"] == self.winning_score
