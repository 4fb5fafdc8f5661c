"""Where a rank keeps a sharded module's stores, and the checks that all the ranks resume from one point."""

import json
import os
import urllib.parse
from collections.abc import Callable
from pathlib import Path

from hotrow.torchrec._tables import ShardTables

# Gives every rank's list of numbers to every rank.
Gather = Callable[[list[int]], list[list[int]]]

VERSION = 1
_ADVICE = "or delete the stores on every rank and load a checkpoint"


def folder_of(storage_dir: str | os.PathLike[str], rank: int, module_name: str | None) -> Path:
    return Path(storage_dir, f"rank-{rank}", urllib.parse.quote(module_name or "model", safe=""))


def claim(folder: Path, ranks: int, shards: dict[str, list[str]], gather: Gather) -> None:
    """Records which shards each store has. Under another plan, a shard that had moved would silently start afresh."""
    file, plan = folder / "plan.json", {"version": VERSION, "ranks": ranks, "stores": shards}
    stored = json.loads(file.read_bytes()) if file.exists() else None
    if others := [rank for rank, [differs] in enumerate(gather([stored not in (None, plan)])) if differs]:
        raise ValueError(
            f"the stores of ranks {others} were made under another sharding plan, which `plan.json` in a folder such as "
            f"{folder} describes; use that plan, {_ADVICE}"
        )
    if stored is None:
        folder.mkdir(parents=True, exist_ok=True)
        with open(draft := file.with_suffix(".draft"), "w", encoding="utf-8") as stream:
            json.dump(plan, stream, indent=1)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)


def check_level(folder: Path, own: list[ShardTables], gather: Gather) -> bool:
    """Raises on every rank unless all the stores are new, or all are at one step. Returns whether they have resumed."""
    new = -1
    steps = [tables._core.step_count if tables.is_resumed else new for tables in own]
    spans = gather([len(steps), min(steps, default=0), max(steps, default=0)])
    found = {rank: sorted({least, most}) for rank, (count, least, most) in enumerate(spans) if count}
    distinct = {step for each in found.values() for step in each}
    if len(distinct) > 1:
        told = {rank: " and ".join("none" if step == new else str(step) for step in each) for rank, each in found.items()}
        raise ValueError(
            f"the ranks' stores, such as {folder}, were flushed at different steps: "
            f"{', '.join(f'{each} on rank {rank}' for rank, each in told.items())}; restore them from a backup, {_ADVICE}"
        )
    return bool(distinct - {new})
