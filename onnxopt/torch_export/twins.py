"""Stand in for the TorchRec modules that trace badly or not at all, for the length of an export.

A twin is the same object with another class and a copy of its state. It thus keeps the module's
hooks and methods, and every reference to the module reaches it. Only this file imports TorchRec.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torchrec import EmbeddingBagCollection, JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.quant import embedding_modules as quantized

from onnxopt.common.errors import InputError
from onnxopt.jagged.schemas import MODES, ROW_HEADER

Module = torch.nn.Module
_batched_bag = torch.ops.onnxopt.batched_bag.default  # bags.py defines it
_Read = tuple[str, int, str]  # a feature's name, its table and its mode
_BITS = {"FP32": 32, "FP16": 16, "INT8": 8, "INT4": 4}
_FLOATS = {32: torch.float32, 16: torch.float16}


@contextmanager
def swapped(model: Any) -> Iterator[None]:
    """Turn such modules of the model into their twins, and restore them afterwards."""
    with ExitStack() as undo:
        for module in list(model.modules()):
            twin = next((twin for twin in _TWINS if isinstance(module, twin.__base__)), None)
            if twin is None:
                continue
            own, state = type(module), vars(module)
            undo.callback(_become, module, own, state)
            # A subclass keeps its own `forward`, whose call of `super().forward` reaches ours.
            kind = twin if own is twin.__base__ else type(own.__name__, (own, twin), {})
            _become(module, kind, {**state, "_modules": dict(module._modules)})
            twin._prepare(module)
        yield


def _become(module: Any, kind: type, state: dict[str, Any]) -> None:
    object.__setattr__(module, "__class__", kind)
    object.__setattr__(module, "__dict__", state)


def _stored_tables(collection: Any) -> Iterator[tuple[Any, int, Any]]:
    """Yield the config, bits and rows of each table of a quantized collection, in output order.

    The rows are in the layout of BatchedEmbeddingBag, which is FBGEMM's without its padding.
    """
    if not collection.output_dtype().is_floating_point:
        raise InputError(
            f"cannot export a collection whose output_dtype is {collection.output_dtype()}; "
            "quantize it with output_dtype=torch.float"
        )
    groups = zip(collection._key_to_tables.values(), collection._emb_modules, strict=True)
    for configs, group in groups:
        for config, (rows, _) in zip(configs, group.split_embedding_weights(False), strict=True):
            bits = _BITS.get(config.data_type.name)
            if bits is None or config.use_virtual_table:
                kind = "virtual" if bits else config.data_type.name
                raise InputError(
                    f"cannot export the {kind} table {config.name!r}; "
                    f"a table must be stored whole, as one of {', '.join(_BITS)}"
                )
            size = config.embedding_dim * bits // 8 + (0 if bits in _FLOATS else ROW_HEADER)
            yield config, bits, rows[:, :size].contiguous().view(_FLOATS.get(bits, torch.uint8))


class _Table(Module):  # type: ignore[misc,valid-type]
    """A table holds its rows as they are stored, and looks up single rows."""

    def __init__(self, bits: int, rows: Any) -> None:
        super().__init__()
        self.bits = bits
        self.register_buffer("weight", rows)

    def forward(self, ids: Any) -> Any:
        if self.bits in _FLOATS:
            return self.weight.index_select(0, ids)
        # Bags of one id are several times faster than dequantizing in standard ops.
        offsets = torch.arange(ids.shape[0] + 1, device=ids.device)
        return _batched_bag(ids, offsets, None, [self.weight], 1, [0], [0], [0], [self.bits])


def _key_of(features: Any, name: str) -> int:
    keys: list[str] = features.keys()
    if name not in keys:
        raise InputError(f"a table reads the feature {name!r}, but the keys are {', '.join(keys)}")
    return keys.index(name)


def _pooled(
    collection: Any, features: Any, tables: list[Any], bits: list[int], reads: list[_Read]
) -> Any:
    """Pool all tables in one BatchedEmbeddingBag, which also picks their keys."""
    return _batched_bag(
        features.values(),
        features.offsets(),
        features.weights().float() if collection.is_weighted() else None,
        tables,
        len(features.keys()),
        [_key_of(features, name) for name, _, _ in reads],
        [table for _, table, _ in reads],
        [MODES.index(mode) for _, _, mode in reads],
        bits,
    )


class _FloatBags(EmbeddingBagCollection):  # type: ignore[misc]
    """This twin pools all tables in one op, where the module would take the features apart."""

    def _prepare(self) -> None:
        bags = self.embedding_bags.values()
        self._is_plain = all(
            type(bag) is torch.nn.EmbeddingBag
            and bag.weight.dtype in _FLOATS.values()
            and (bag.padding_idx, bag.max_norm) == (None, None)
            and not (bag._forward_hooks or bag._forward_pre_hooks)
            and (bag.mode == "sum" or not self.is_weighted())
            for bag in bags
        )

    def forward(self, features: Any) -> Any:
        is_even = isinstance(features, KeyedJaggedTensor) and not features.variable_stride_per_key()
        if not (self._is_plain and is_even) or features.inverse_indices_or_none() is not None:
            return super().forward(features)
        bags = list(self.embedding_bags.values())
        reads = [(n, i, bag.mode) for i, bag in enumerate(bags) for n in self._feature_names[i]]
        bits = [8 * bag.weight.element_size() for bag in bags]
        pooled = _pooled(self, features, [bag.weight for bag in bags], bits, reads)
        return KeyedTensor(self._embedding_names, self._lengths_per_embedding, pooled)


class _QuantizedBags(quantized.EmbeddingBagCollection):  # type: ignore[misc]
    """This twin pools all quantized tables in one op, and leaves them as they are stored."""

    def _prepare(self) -> None:
        tables = list(_stored_tables(self))
        self._modules.pop("tbes", None)
        self.embedding_bags = torch.nn.ModuleDict(
            {c.name: _Table(*stored) for c, *stored in tables}
        )
        reads = [(i, table[0]) for i, table in enumerate(tables) for _ in table[0].feature_names]
        modes = [config.pooling.name.lower() for _, config in reads]
        for mode, (_, config) in zip(modes, reads, strict=True):
            if mode not in MODES or (self.is_weighted() and mode != "sum"):
                raise InputError(
                    f"cannot export the table {config.name!r}, whose pooling is {mode}; "
                    "a bag takes a sum, or without weights a mean"
                )
        self._reads = list(zip(self._feature_names, (i for i, _ in reads), modes, strict=True))

    def forward(self, features: Any) -> Any:
        if features.variable_stride_per_key():
            raise InputError("a quantized EmbeddingBagCollection takes no variable batch")
        tables = list(self.embedding_bags.values())
        weights, bits = [table.weight for table in tables], [table.bits for table in tables]
        pooled = _pooled(self, features, weights, bits, self._reads)
        return KeyedTensor(
            self._embedding_names, self._length_per_key, pooled.to(self.output_dtype())
        )


class _QuantizedSequences(quantized.EmbeddingCollection):  # type: ignore[misc]
    """This twin looks up each feature by itself, with no permute."""

    def _prepare(self) -> None:
        tables = list(_stored_tables(self))
        self._modules.pop("tbes", None)
        self.embeddings = torch.nn.ModuleDict({c.name: _Table(*stored) for c, *stored in tables})
        outputs = [n for names in self._embedding_names_by_batched_tables.values() for n in names]
        reads = [(c.name, feature) for c, _, _ in tables for feature in c.feature_names]
        self._reads = dict(zip(outputs, reads, strict=True))

    def forward(self, features: Any) -> dict[str, Any]:
        by_key, found = list(features.to_dict().values()), {}
        for output, (table, feature) in self._reads.items():
            lists = by_key[_key_of(features, feature)]
            found[output] = JaggedTensor(
                self.embeddings[table](lists.values()).to(self.output_dtype()),
                weights=lists.values() if self.need_indices() else None,
                lengths=lists.lengths(),
            )
        return found


class _Regroup(KTRegroupAsDict):  # type: ignore[misc]
    """This twin cuts and joins blocks of columns. The module would keep the tracer's tensors."""

    def _prepare(self) -> None:
        del self._permute_pooled_embs_impl

    def forward(self, keyed_tensors: Sequence[Any]) -> dict[str, Any]:
        blocks = {key: x for keyed in keyed_tensors for key, x in keyed.to_dict().items()}
        axis = keyed_tensors[0].key_dim()
        joined = [torch.cat([blocks[key] for key in group], axis) for group in self._groups]
        return dict(zip(self._keys, self.embedding_cast(joined), strict=True))


_TWINS: tuple[Any, ...] = _FloatBags, _QuantizedBags, _QuantizedSequences, _Regroup
