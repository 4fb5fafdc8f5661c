"""TorchRec's sharded modules, with hotrow's tables in place of FBGEMM's fused ones."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor
from torchrec.distributed import embedding, embeddingbag
from torchrec.distributed.embedding_types import GroupedEmbeddingConfig, ShardedEmbeddingModule
from torchrec.distributed.types import ShardingEnv2D, ShardingType
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from hotrow.torch import EmbeddingBags, PoolingMode
from hotrow.torch._devices import check_is_supported
from hotrow.torch._settings import draw_seed
from hotrow.torchrec import _release
from hotrow.torchrec._buckets import SHARDINGS, route_by_bucket
from hotrow.torchrec._checkpoint import save_in_pieces
from hotrow.torchrec._lookups import Lookup, PooledLookup, SequenceLookup, is_ours
from hotrow.torchrec._means import Means
from hotrow.torchrec._options import LOCATIONS, Options
from hotrow.torchrec._stores import Plan, RankFolder
from hotrow.torchrec._tables import ShardTables, native_spread, shard_name

_DATA_PARALLEL = ShardingType.DATA_PARALLEL.value


class _Sharded(ShardedEmbeddingModule):
    # TorchRec's names for the module's tables and for their configurations.
    _tables_name: str
    _configs_name: str

    def __init__(
        self, sharder: Any, module: Any, plan: Any, env: Any, device: torch.device | None, name: str | None, **rest: Any
    ) -> None:
        if isinstance(env, ShardingEnv2D) or env.output_dtensor:
            raise NotImplementedError("hotrow does not support two-dimensional sharding or `output_dtensor`")
        check_is_supported(device := torch.device(device or "cpu"))
        self._options: Options = sharder._hotrow_options
        self._unmet_keyed: set[str] = sharder._hotrow_unmet_keyed
        self._unmet_keyed -= plan.keys()
        self._is_building, self._is_resumed, self._are_steps_level = True, False, False
        self._folder = None if self._options.storage_dir is None else RankFolder.of(self._options.storage_dir, env.rank)
        self._own_tables: list[ShardTables] = []
        self._own_shards: dict[str, list[Shard]] = {}
        codecs = sharder.qcomm_codecs_registry
        try:
            super().__init__(module, plan, env, sharder.fused_params, device, codecs, module_fqn=name, **rest)
            self._finish_building()
        except BaseException as error:
            for tables in self._own_tables:
                tables._core.discard()
            if isinstance(error, AttributeError) and _release.RELEASE not in _release.TESTED:
                raise RuntimeError(_release.changed(f"the attribute `{error.name}`")) from error
            raise

    def _finish_building(self) -> None:
        self._is_building = False
        if self._folder is None:
            return
        for tables in [] if self._is_resumed else self._own_tables:
            # This forces a first flush, so that a store which later has none is known to be lost.
            tables.set_optimizer_step(0)
            tables.flush()
        self._folder.add(self._name, self._store_plan, [tables._core for tables in self._own_tables])

    @property
    def _name(self) -> str:
        """The collection's name in the model. Sharders that wrap others do not pass it on."""
        return str(self._module_fqn or f"with-{min(self._table_names)}")

    def _shardings(self) -> Iterable[Any]:
        raise NotImplementedError

    def _new_lookup(self, kind: ShardingType, **arguments: Any) -> Lookup:
        raise NotImplementedError

    @functools.cached_property
    def _served(self) -> set[str]:
        """The names of the tables that hotrow has, on any rank."""
        plan = {name: each for name, each in self.module_sharding_plan.items() if each.sharding_type != _DATA_PARALLEL}
        for name, each in plan.items():
            if self._table_name_to_config[name].use_virtual_table:
                raise NotImplementedError(
                    f"hotrow does not support `use_virtual_table`, which table {name!r} has; give the sharder `keyed`"
                )
            if each.compute_kernel not in LOCATIONS:
                warnings.warn(
                    f"table {name!r} is not hotrow's, since its plan has the kernel {each.compute_kernel!r}", stacklevel=2
                )
        return {name for name, each in plan.items() if each.compute_kernel in LOCATIONS}

    def _check_keyed(self) -> None:
        for name in self._options.keyed.keys() & self.module_sharding_plan.keys():
            kind, config = self.module_sharding_plan[name].sharding_type, self._table_name_to_config[name]
            if kind not in SHARDINGS or name not in self._served:
                raise NotImplementedError(
                    f"table {name!r} is keyed, so it needs a fused kernel and {' or '.join(SHARDINGS)} sharding"
                )
            if native_spread(config.init_fn) is None:
                raise NotImplementedError(
                    f"table {name!r} is keyed, so its `init_fn` must be a `functools.partial` of `torch.nn.init` that is "
                    "uniform or normal around 0"
                )
            if getattr(self, "_use_index_dedup", False):
                raise NotImplementedError(f"hotrow does not support `use_index_dedup` with the keyed table {name!r}")

    def _create_input_dist(self, *arguments: Any, **options: Any) -> None:
        # By the first batch, the sharder has seen all the model's collections.
        for name in sorted(self._unmet_keyed):
            raise ValueError(f"`keyed` has {name!r}, and its sharder has sharded no table {name!r}")
        super()._create_input_dist(*arguments, **options)
        for kind, sharding, exchange in zip(self._sharding_types, self._shardings(), self._input_dists):
            if kind == ShardingType.ROW_WISE.value:
                tables = [table for group in sharding._grouped_embedding_configs for table in group.embedding_tables]
                buckets = [
                    table.num_embeddings * (table.name in self._options.keyed)
                    for table in tables
                    for _ in table.feature_names
                ]
                if any(buckets):
                    route_by_bucket(exchange, buckets, self._device)

    def _create_lookups(self) -> None:
        self._check_keyed()
        shardings = dict(zip(self._sharding_types, self._shardings()))
        groups = {kind: each._grouped_embedding_configs_per_rank[each._rank] for kind, each in shardings.items()}
        stores = {f"{kind}-{number}": group for kind in groups for number, group in enumerate(filter(is_ours, groups[kind]))}
        shards = {name: sorted(map(shard_name, group.embedding_tables)) for name, group in stores.items()}
        self._store_plan = Plan(ranks=self._env.world_size, tables=sorted(self._served), stores=shards)
        self._is_resumed = self._folder is not None and self._folder.check_plan(self._name, self._store_plan, self._gather)
        initialisers = {name: self._table_name_to_config[name].init_fn for name in self._served}
        options = dataclasses.replace(self._options, seed=self._seed())

        def open_tables(group: GroupedEmbeddingConfig, pooling: PoolingMode) -> ShardTables:
            name = next(name for name, each in stores.items() if each is group)
            store = None if self._folder is None else self._folder.store_path(self._name, name)
            self._own_tables.append(ShardTables(group, pooling, self._device, options, store, initialisers))
            return self._own_tables[-1]

        for kind, sharding in shardings.items():
            given = {
                "grouped_configs": groups[kind],
                "pg": self._env.process_group,
                "device": self._device,
                "env": self._env,
            }
            is_stock = kind == _DATA_PARALLEL
            self._lookups.append(
                sharding.create_lookup()
                if is_stock
                else self._new_lookup(ShardingType(kind), open_tables=open_tables, **given)
            )
        if self._folder is not None and self._is_resumed:
            self._folder.check_steps(self._name, [tables._core for tables in self._own_tables], self._gather)

    def _seed(self) -> int:
        if self._options.seed is not None:
            return self._options.seed
        # A checkpoint lacks a disk table's unwritten rows and a keyed table's later keys, so a resume needs the same seed.
        return self._gather([draw_seed()])[0][0] if self._folder is None and not self._options.keyed else 0

    def _gather(self, numbers: list[int]) -> list[list[int]]:
        if self._env.world_size == 1:
            return [numbers]
        own = torch.tensor(numbers, dtype=torch.int64, device=self._device)
        gathered = [torch.empty_like(own) for _ in range(self._env.world_size)]
        dist.all_gather(gathered, own, self._env.process_group)
        return [each.tolist() for each in gathered]

    def _initialize_torch_state(self) -> None:
        super()._initialize_torch_state()
        for name in self._served:
            save_in_pieces(self._model_parallel_name_to_sharded_tensor[name])
            # TorchRec's load would join a table's shards in memory, so it must not see them.
            self._own_shards[name] = self._model_parallel_name_to_local_shards.pop(name)

    def reset_parameters(self) -> None:
        configs = getattr(self, self._configs_name)
        setattr(self, self._configs_name, [config for config in configs if config.name not in self._served])
        try:
            super().reset_parameters()
        finally:
            setattr(self, self._configs_name, configs)
        if not (self._is_building and self._is_resumed):
            for kernel in (each for lookup in self._lookups if isinstance(lookup, Lookup) for each in lookup.kernels):
                kernel.initialise(self._is_building)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        for tables in self._own_tables:
            tables._prepare_state()
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        keys = {
            name: key for name in self._own_shards if (key := f"{prefix}{self._tables_name}.{name}.weight") in state_dict
        }
        # TorchRec copies in the weights of the unsharded module, which must not replace those of a store.
        if not (self._is_building and self._is_resumed):
            # Nor can they be a keyed table's.
            loaded = {name: key for name, key in keys.items() if not (self._is_building and name in self._options.keyed)}
            copies = [copy for name, key in loaded.items() for copy in self._copies(name, key, state_dict[key])]
            _copy_as_one_load(copies)
        state_dict.update({key: getattr(self, self._tables_name)[name].weight for name, key in keys.items()})
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _copies(self, name: str, key: str, value: object) -> list[tuple[Any, Tensor]]:
        """Pairs each of a table's local shards with its part of `value`."""
        shards, shape = self._own_shards[name], self._name_to_table_size[name]
        if not isinstance(value, Tensor):
            raise TypeError(f"{key} is of type {type(value).__name__}, and must be a tensor")
        if (found := list(value.metadata().size if isinstance(value, ShardedTensor) else value.shape)) != list(shape):
            raise ValueError(f"size mismatch for {key}: the state has {found}, and the table has {list(shape)}")
        if not isinstance(value, ShardedTensor):
            blocks = map(_block_of, shards)
            parts = (value.narrow(0, row, rows).narrow(1, column, columns) for row, column, rows, columns in blocks)
            return [(shard.tensor, part) for shard, part in zip(shards, parts)]
        given = sorted(value.local_shards(), key=_block_of)
        if [*map(_block_of, given)] != sorted(map(_block_of, shards)):
            raise ValueError(f"{key} was sharded in another way; `torch.distributed.checkpoint` can load it")
        return [(own.tensor, other.tensor) for own, other in zip(sorted(shards, key=_block_of), given)]

    def input_dist(self, ctx: Any, features: Any) -> Any:
        if not self._are_steps_level:
            # A checkpoint of some tables gives its count only to the ranks that have those.
            counts = [tables._core.step_count for tables in self._own_tables]
            [steps] = max(self._gather([max(counts, default=0)]))
            for tables, count in zip(self._own_tables, counts):
                if count != steps:
                    tables.set_optimizer_step(steps)
            self._are_steps_level = True
        ctx.hotrow_lookups = self._lookups
        return super().input_dist(ctx, features)

    def update_shards(self, *_: object, **__: object) -> None:
        raise NotImplementedError(
            "hotrow does not support resharding in place; save a checkpoint, and load it under the new plan"
        )


def _block_of(shard: Shard) -> list[int]:
    """Its first row, its first column, its rows and its columns."""
    return [*shard.metadata.shard_offsets, *shard.metadata.shard_sizes]


def _copy_as_one_load(copies: list[tuple[Any, Tensor]]) -> None:
    """If a copy fails, the tables that were loaded before it count as half-written."""
    unfinished = ["`load_state_dict` did not finish"]
    for target, source in copies:
        if target is not source:
            target.copy_(source.detach() if source.requires_grad else source)
            target.core.note_load(unfinished)
    unfinished.clear()


class ShardedEmbeddingBagCollection(_Sharded, embeddingbag.ShardedEmbeddingBagCollection):
    _tables_name, _configs_name = "embedding_bags", "_embedding_bag_configs"

    def _finish_building(self) -> None:
        outputs = self._embedding_names, self._embedding_dims
        self._means = Means(self._embedding_bag_configs, self.module_sharding_plan, *outputs, self._device)
        super()._finish_building()

    def input_dist(self, ctx: Any, features: Any) -> Any:
        # TorchRec reads this flag twice: here to make its own divisor, and later to apply `ctx.divisor`.
        self._has_mean_pooling_callback = False
        try:
            exchange = super().input_dist(ctx, features)
        finally:
            self._has_mean_pooling_callback = bool(self._means.features)
        if self._means.features:
            ctx.divisor = self._means.divisor(maybe_td_to_kjt(features))
        return exchange

    def _shardings(self) -> Any:
        return self._embedding_shardings

    def _new_lookup(self, kind: ShardingType, **arguments: Any) -> Lookup:
        # A grid shard pools as a table-row-wise one does.
        return PooledLookup(
            sharding_type=ShardingType.TABLE_ROW_WISE if kind == ShardingType.GRID_SHARD else kind, **arguments
        )


class ShardedEmbeddingCollection(_Sharded, embedding.ShardedEmbeddingCollection):
    _tables_name, _configs_name = "embeddings", "_embedding_configs"

    def _shardings(self) -> Any:
        return self._sharding_type_to_sharding.values()

    def _new_lookup(self, kind: ShardingType, **arguments: Any) -> Lookup:
        if self.enable_embedding_update:
            raise NotImplementedError("hotrow does not support `enable_embedding_update`")
        return SequenceLookup(**arguments)


def local_tables(model: nn.Module) -> list[EmbeddingBags]:
    """Returns the modules that hold this rank's shards of a sharded model, to flush them, close them or read their statistics."""
    return [tables for module in model.modules() if isinstance(module, _Sharded) for tables in module._own_tables]
