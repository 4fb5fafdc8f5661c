"""`ShardCore`: the tables of one rank's shards, whose count of steps must stay level with the other ranks'."""

from collections.abc import Callable

from hotrow.torch._core import Core


class ShardCore(Core):
    """Counts training forward passes, as FBGEMM does.

    Every rank makes the same number of those. The tables' own count would fall behind on a rank whose gradient overflowed,
    or whose result went unused.
    """

    step_count = 0
    before_flush: Callable[[], None] | None = None

    def set_step_count(self, steps: int) -> None:
        self.tables.set_steps(steps)
        self.step_count = steps

    def store_step_count(self) -> None:
        """Waits, and gives the count to the tables if they have a store."""
        if self.has_open_store and self.tables.steps() != self.step_count:
            self.tables.set_steps(self.step_count)

    def prepare_flush(self) -> None:
        self.store_step_count()
        if self.before_flush is not None and self.has_open_store and self.needs_flush:
            self.before_flush()

    def flush(self) -> None:
        self.prepare_flush()
        super().flush()

    def close(self) -> None:
        self.prepare_flush()
        super().close()

    def revert(self) -> None:
        super().revert()
        self.step_count = self.tables.steps()
