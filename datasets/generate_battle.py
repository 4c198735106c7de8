"""Writes the tasks of the `battle` environment, as JSONL and as verl's Parquet. Held-out ones have other seeds."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

HERE = Path(__file__).parent
TRAINED, UNSEEN = ("3m", "8m", "2s3z", "3s_vs_5z"), ("3s5z", "5m_vs_6m")
POOR = (
    'def act(allies, enemies):\n    return ["stop" for ally in allies]',
    'def act(allies, enemies):\n    return ["east" for ally in allies]',
    "def act(allies, enemies):\n    target = max(enemies, key=lambda e: e.health)\n"
    "    return [target for ally in allies]",
)


def tasks(maps: tuple[str, ...], seeds: range) -> list[dict]:
    return [
        {
            "id": f"{name}-{seed}",
            "messages": [{"role": "user", "content": f"This is battle {seed}."}],
            "map": name,
            "seed": seed,
        }
        for seed in seeds
        for name in maps
    ]


def verl(row: dict) -> dict:
    return {
        "id": row["id"],
        "data_source": "smax",
        "prompt": row["messages"],
        "ability": "code",
        "reward_model": {"style": "rule", "ground_truth": ""},
        "extra_info": {"map": row["map"], "seed": row["seed"]},
    }


def main() -> None:
    focus, kite = ((HERE / f"battle_{name}.py").read_text() for name in ("focus", "kite"))
    shown = [
        row | {"script": (*POOR, kite if row["map"] == "3s_vs_5z" else focus)[row["seed"] % 4]}
        for row in tasks(TRAINED, range(100, 132))
    ]
    files = {"train": tasks(TRAINED, range(100, 150)), "heldout": tasks(TRAINED + UNSEEN, range(900, 905))}
    (folder := HERE / "battle").mkdir(exist_ok=True)
    for name, rows in (files | {"demonstrations": shown}).items():
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    for name, rows in files.items():
        pq.write_table(pa.Table.from_pylist(list(map(verl, rows))), folder / f"{name}.parquet")


if __name__ == "__main__":
    main()
