"""Infer the ops of `ai.onnx.ml`, for most of which ONNX has no shape, or not onnxruntime's."""

from collections.abc import Callable

from onnx import TensorProto

from onnxopt.ir import Node, Value, dims
from onnxopt.ir.dims import Dim
from onnxopt.ops import info
from onnxopt.ops.facts import Deduction, Fact
from onnxopt.ops.standard import facts_from_onnx

FLOAT = TensorProto.FLOAT


def infers(*ops: str) -> Callable[[info.ShapeRule], info.OpInfo]:
    return info.infers(*(f"ai.onnx.ml::{op}" for op in ops))


def _rows(x: Value) -> Dim | None:
    """Return the number of rows of features. A vector is a single row."""
    if x.shape is None or len(x.shape) > 2:
        return None
    return x.shape[0] if len(x.shape) == 2 else 1


@infers("Binarizer", "Imputer", "Normalizer", "Scaler")
def feature_by_feature(node: Node, _: Deduction) -> Fact:
    x, is_float = node.operand(0), node.op.endswith(("Normalizer", "Scaler"))
    return Fact(FLOAT if is_float else x.dtype, x.shape)


@infers("CategoryMapper", "LabelEncoder")
def element_by_element(node: Node, _: Deduction) -> Fact:
    return Fact(facts_from_onnx(node)[0].dtype, node.operand(0).shape)


@infers("ArrayFeatureExtractor")
def extractor(node: Node, _: Deduction) -> Fact:
    x, indices = node.operands()
    if not x.shape:
        return Fact(x.dtype)
    count = None if indices.shape is None else dims.product(indices.shape)
    return Fact(x.dtype, [*(x.shape[:-1] or [1]), count])


@infers("FeatureVectorizer")
def vectorizer(node: Node, _: Deduction) -> Fact:
    return Fact(FLOAT, [_rows(node.operand(0)), sum(node.get("inputdimensions"))])


@infers("DictVectorizer")
def dict_vectorizer(node: Node, _: Deduction) -> Fact:
    vocabulary = node.get("string_vocabulary") or node.get("int64_vocabulary")
    return Fact(facts_from_onnx(node)[0].dtype, [1, len(vocabulary)])


@infers("LinearRegressor", "SVMRegressor", "TreeEnsembleRegressor")
def regressor(node: Node, _: Deduction) -> Fact:
    return Fact(FLOAT, [_rows(node.operand(0)), node.get("targets") or node.get("n_targets", 1)])


@infers("LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier")
def classifier(node: Node, _: Deduction) -> list[Fact]:
    rows, words = _rows(node.operand(0)), node.get("classlabels_strings")
    classes = len(words or node.get("classlabels_int64s") or node.get("classlabels_ints", ()))
    scores = classes if classes >= 2 else None
    if classes > 2 and node.get("vectors_per_class") and not node.get("prob_a"):
        scores = classes * (classes - 1) // 2  # one for each pair of classes
    labels = TensorProto.STRING if words else TensorProto.INT64
    return [Fact(labels, [rows]), Fact(FLOAT, [rows, scores])]
