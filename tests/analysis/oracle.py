"""Checks every inferred dtype, shape and symbolic value against what onnxruntime computes."""

import math

import numpy as np
import onnx

from onnxopt.analysis.inference import infer_model
from onnxopt.storage.reader import read_model
from tests.support import session


def _broadcast(*sizes):
    (size,) = set(sizes) - {1} or {1}
    return size


FUNCTIONS = {
    "broadcast": _broadcast,
    "floordiv": lambda a, b: a // b,
    "group": lambda a: a,
    "if_negative": lambda test, then, otherwise: then if test < 0 else otherwise,
    "max": max,
    "min": min,
    "nonzero_or": lambda size, fallback: size or fallback,
    "unless_empty": lambda count, size, fallback: size if count else fallback,
}


def evaluate(dim, symbols):
    """Raises KeyError for a symbol that has not been seen yet."""
    if isinstance(dim, int):
        return dim

    def atom_value(atom):
        if atom.kind == "symbol":
            return symbols[atom]
        return FUNCTIONS[atom.kind](*(evaluate(argument, symbols) for argument in atom.arguments))

    return sum(factor * math.prod(map(atom_value, atoms)) for atoms, factor in dim.terms.items())


def _bind(dim, actual, symbols):
    """A symbol gets its value where it first appears alone."""
    if not isinstance(dim, int) and len(dim.terms) == 1:
        ((atoms, factor),) = dim.terms.items()
        if factor == 1 and len(atoms) == 1 and atoms[0].kind == "symbol":
            assert atoms[0].low <= actual <= atoms[0].high
            symbols.setdefault(atoms[0], actual)


def check_facts(original, feeds):
    """Returns the main graph's values by name, and on how many of the feeds the model ran."""
    ir, _ = read_model(original)
    infer_model(ir)
    values = [value for value in ir.graph.values() if value.dtype and value.const is None]
    probed = onnx.ModelProto()
    probed.CopyFrom(original)
    del probed.graph.output[:], probed.graph.value_info[:]
    probed.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in values)
    loaded, runs = session(probed), 0
    for feed in feeds:
        try:
            arrays = loaded.run(None, feed)
        except Exception:  # not a valid input, and facts hold for valid ones
            continue
        runs, symbols, claims = runs + 1, {}, []
        for value, array in zip(values, arrays, strict=True):
            assert onnx.helper.np_dtype_to_tensor_dtype(array.dtype) == value.dtype, value
            if value.shape is not None:
                assert len(value.shape) == array.ndim, (value.producer, value.shape, array.shape)
                claims += [(value, *pair) for pair in zip(value.shape, array.shape, strict=True)]
            if value.items is not None:
                actual = array.astype(np.int64).ravel().tolist()
                claims += [(value, *pair) for pair in zip(value.items.flat, actual, strict=True)]
        for _, dim, actual in claims:
            _bind(dim, actual, symbols)
        for value, dim, actual in claims:
            assert evaluate(dim, symbols) == actual, (value.producer, dim, actual, symbols)
    return {value.name: value for value in values}, runs
