"""A rank's folder of stores, and the checks that every store of every rank resumes from one point of one run."""

import json
import os
import urllib.parse
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

from hotrow import _native
from hotrow.torchrec._core import ShardCore

# Gives every rank's list of numbers to every rank.
Gather = Callable[[list[int]], list[list[int]]]

VERSION = 1
_ADVICE = "restore the `storage_dir` from a backup, or delete it on every rank and load a checkpoint"
_open: "weakref.WeakValueDictionary[Path, RankFolder]" = weakref.WeakValueDictionary()


class Plan(TypedDict):
    """How a collection is sharded, as one rank sees it."""

    ranks: int
    tables: list[str]
    # The names of the shards in each of this rank's stores.
    stores: dict[str, list[str]]


class RankFolder:
    """Keeps `shards.json`, which has each collection's plan, and the steps that the last two flushes were to commit.

    Stores flush one at a time, so a crash can leave some at each of the two. Collections may count steps at different rates.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path / "shards.json"
        self._cores: dict[str, weakref.WeakSet[ShardCore]] = {}
        self._plans: dict[str, Plan] = {}
        # While the stores open, these are narrowed to the flushes that they agree with.
        self._flushes: list[dict[str, int]] = [{}]

    @staticmethod
    def of(storage_dir: str | os.PathLike[str], rank: int) -> "RankFolder":
        path = Path(storage_dir, f"rank-{rank}").resolve()
        return _open.setdefault(path, RankFolder(path))

    def store_path(self, collection: str, store: str) -> Path:
        return self._path / urllib.parse.quote(collection, safe="") / store

    def check_plan(self, collection: str, plan: Plan, gather: Gather) -> bool:
        """Returns whether a collection resumes. It raises on every rank if any rank would lose or misplace trained rows."""
        try:
            self._check_own_plan(collection, plan)
            problem = None
        except (OSError, ValueError) as error:
            problem = error
        found = gather([problem is not None, collection in self._plans])
        if problem is not None:
            raise problem
        for rank, (has_problem, _) in enumerate(found):
            if has_problem:
                raise ValueError(f"the stores of rank {rank} cannot resume, and that rank's error says why")
        if 0 < len(lacking := [rank for rank, (_, has_plan) in enumerate(found) if not has_plan]) < len(found):
            raise ValueError(f"ranks {lacking} have no stores for {collection!r}, and the others do; {_ADVICE}")
        return not lacking

    def _check_own_plan(self, collection: str, plan: Plan) -> None:
        if not any(map(self._steps_now, self._cores)):
            self._read()
        folder, stored = self.store_path(collection, ""), self._plans.get(collection)
        flushed = {store.name for store in folder.glob("*/") if _native.stored_optimizer(store) is not None}
        if stored is None:
            if flushed:
                raise ValueError(f"{folder} has stores that {self._file} does not list; {_ADVICE}")
            for other, its in self._plans.items():
                if its["stores"] and not self._steps_now(other) and {*its["tables"]} & {*plan["tables"]}:
                    raise ValueError(
                        f"{self._file} has tables of {collection!r} under {other!r}; give the collection that name in the "
                        "model again, or use another `storage_dir` and load a checkpoint"
                    )
        elif stored != plan:
            raise ValueError(
                f"{self._file} has another sharding plan for {collection!r}, or its tables were grouped by other optimizer "
                "settings; shard it as before, or use another `storage_dir` and load a checkpoint"
            )
        elif lost := sorted(plan["stores"].keys() - flushed):
            raise ValueError(f"the store {folder / lost[0]} is missing; {_ADVICE}")

    def _read(self) -> None:
        record: dict[str, Any] = {"version": VERSION, "collections": {}, "flushes": [{}]}
        try:
            record = json.loads(self._file.read_bytes()) if self._file.exists() else record
            if record["version"] == VERSION:
                self._plans, self._flushes = dict(record["collections"]), [*map(dict, record["flushes"])]
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{self._file} is damaged ({error!r}); {_ADVICE}") from None
        if record["version"] != VERSION:
            raise ValueError(f"{self._file} has version {record['version']}, and this release of hotrow reads {VERSION}")

    def check_steps(self, collection: str, cores: list[ShardCore], gather: Gather) -> None:
        """Raises on every rank unless a collection's stores are all at one step, and at the flush of those opened before."""
        steps = [core.step_count for core in cores]
        agreeing = [flush for flush in self._flushes if all(flush.get(collection) == each for each in steps)]
        found = gather([len(steps), min(steps, default=0), max(steps, default=0), len(agreeing)])
        spans = {rank: sorted({least, most}) for rank, (count, least, most, _) in enumerate(found) if count}
        if len({step for span in spans.values() for step in span}) > 1:
            told = ", ".join(f"{' and '.join(map(str, span))} on rank {rank}" for rank, span in spans.items())
            raise ValueError(f"the stores of {collection!r} were flushed at different steps: {told}; {_ADVICE}")
        if not all(agreements for *_, agreements in found):
            raise ValueError(f"the stores of {collection!r} were not flushed with the rest of the `storage_dir`; {_ADVICE}")
        self._flushes = agreeing

    def add(self, collection: str, plan: Plan, cores: list[ShardCore]) -> None:
        """Lists a collection whose stores have all been flushed at least once."""
        self._cores[collection] = weakref.WeakSet(cores)
        for core in cores:
            core.before_flush = self._note_flush
        if collection not in self._plans:
            self._plans[collection] = plan
            self._write([flush | self._steps_now(collection) for flush in self._flushes])

    def _steps_now(self, collection: str) -> dict[str, int]:
        """The collection's count of steps under its name, or nothing if this rank has no store of it open."""
        counts = [core.step_count for core in self._cores.get(collection, ()) if core.has_open_store]
        return {collection: max(counts)} if counts else {}

    def _note_flush(self) -> None:
        last = self._flushes[-1]
        flush = last | {name: steps for each in self._cores for name, steps in self._steps_now(each).items()}
        if flush != last:
            self._write([last, flush])

    def _write(self, flushes: list[dict[str, int]]) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        with open(draft := self._file.with_suffix(".draft"), "w", encoding="utf-8") as stream:
            json.dump({"version": VERSION, "collections": self._plans, "flushes": flushes}, stream, indent=1)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(self._file)
        self._flushes = flushes
