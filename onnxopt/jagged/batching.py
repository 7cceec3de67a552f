"""Write BatchedEmbeddingBag in standard ops: each feature is pooled as by EmbeddingBag."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto, numpy_helper

from onnxopt.jagged.pooling import FLOAT, PoolingBody
from onnxopt.jagged.schemas import MODES, ROW_HEADER, Layout
from onnxopt.jagged.writing import END


class BatchedBody(PoolingBody):
    """This pools one feature after the other, with `_table` and `_bits` set for each."""

    def __init__(self, variant: Sequence[str], opset: int) -> None:
        super().__init__(variant, opset)
        self._layout, self._widens = Layout.of(variant), False
        self._table, self._bits, self._label = "", 0, ""  # of the feature that is being written
        self._decodings: list[str] = []

    def refuse(self, faults: str, message: str) -> None:
        super().refuse(faults, self._label + message)

    def write(self) -> list[str]:
        layout = self._layout
        self._check_ranks(f"table{i}" for i in range(len(layout.bits)))
        lists = self.Sub(self.size("offsets"), 1)
        batch = self.Div(lists, layout.key_count)
        uneven = self.differ(self.Mul(batch, layout.key_count), lists)
        self.refuse(uneven, "offsets must have as many bags for each key")
        batch, blocks = self.after_guards(batch), []
        if min(layout.bits) <= 8:  # outside the subgraphs, which all read them
            self._decodings = self._write_decodings()
        for feature, (key, table) in enumerate(zip(layout.keys, layout.tables, strict=True)):
            self._table, self._bits = f"table{table}", layout.bits[table]
            self._mode, self._label = MODES[layout.modes[feature]], f"feature {feature}: "
            start, last = self.Mul(batch, key), self.Mul(batch, key + 1)
            blocks.append(self._pool(self.Slice("offsets", start, self.Add(last, 1))))
        return [self.Concat(*blocks, axis=1)]

    def _write_decodings(self) -> list[str]:
        """Write tables of what a byte means: as the high one of a float16, and as two 4-bit codes.

        The low byte of a float16 counts steps, whose size the high byte decides.
        """
        highs = np.arange(256, dtype=np.uint16) << 8
        with np.errstate(invalid="ignore"):
            bases, nexts = ((highs + i).view(np.float16).astype(np.float32) for i in (0, 1))
            steps = np.nan_to_num(nexts - bases)
        halves = np.stack(np.divmod(range(256), 16)[::-1], 1).astype(np.float32)
        return [self.Constant(value=numpy_helper.from_array(x)) for x in (bases, steps, halves)]

    def _columns(self) -> str:
        stored = self.size(self._table, 1)
        return stored if self._bits > 8 else self.Mul(self.Sub(stored, ROW_HEADER), 8 // self._bits)

    def _looked_up(self, indices: str) -> str:
        rows = self.Gather(self._table, indices)
        if self._bits > 8:
            return self.Cast(rows, to=FLOAT)
        bases, steps, halves = self._decodings
        header = self.Cast(self.Slice(rows, [0], [ROW_HEADER], [1]), to=TensorProto.INT32)
        lows, highs = (self.Gather(header, places, axis=1) for places in ([0, 2], [1, 3]))
        within = self.Mul(self.Cast(lows, to=FLOAT), self.Gather(steps, highs))
        both = self.Add(self.Gather(bases, highs), within)
        codes = self.Slice(rows, [ROW_HEADER], [END], [1])
        if self._bits == 8:
            codes = self.Cast(codes, to=FLOAT)
        else:
            codes = self.Flatten(self.Gather(halves, self.Cast(codes, to=TensorProto.INT32)))
        scale, bias = (self.Gather(both, [place], axis=1) for place in (0, 1))
        return self.Add(self.Mul(codes, scale), bias)
