"""With fixed sizes, every shape is known, and is the one that onnxruntime's kernel makes."""

import itertools

import numpy as np
import pytest

from tests.analysis.oracle import check_facts
from tests.support import I64_MAX, f32, i64, model, rand, session

ML = {"ai.onnx.ml": 3}


def assert_known(text, feed, opset=19, domains=None, **constants):
    """Returns whether the kernel takes the node at all."""
    inputs = ", ".join(
        f"{'string' if x.dtype == object else 'float' if x.dtype.kind == 'f' else 'int64'}"
        f"[{','.join(map(str, x.shape))}] {name}"
        for name, x in feed.items()
    )
    original = model(f"({inputs}) => (y) {{ {text} }}", opset, domains=domains, **constants)
    try:
        session(original).run(None, feed)
    except Exception:
        return False
    values, runs = check_facts(original, [feed])
    assert runs == 1
    for value in values.values():
        assert value.shape is not None and all(type(dim) is int for dim in value.shape), text
    assert "y" in values
    return True


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("ceil", [0, 1])
def test_pools(op, ceil):
    paddings = ["pads=[0,0]", "pads=[1,1]", "pads=[0,2]", "pads=[2,0]", 'auto_pad="VALID"']
    paddings += ['auto_pad="SAME_UPPER"', "dilations=[2], pads=[1,0]"]
    paddings += ['auto_pad="SAME_LOWER", dilations=[2]']
    ran = [
        assert_known(
            f"y = {op}<kernel_shape=[{kernel}], strides=[{stride}], ceil_mode={ceil}, {padding}>(x)",
            {"x": rand(1, 1, size)},
        )
        for size, kernel, stride, padding in itertools.product(
            (2, 5, 6), (1, 3), (1, 2, 4), paddings
        )
    ]
    assert sum(ran) > len(ran) / 2


def test_transposed_convolutions():
    paddings = ['auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER", dilations=[2]', "pads=[1,0]"]
    paddings += ['auto_pad="VALID"', "output_shape=[7]"]
    ran = [
        assert_known(
            f"y = ConvTranspose<strides=[{stride}], output_padding=[{extra}], {padding}>(x, w)",
            {"x": rand(1, 2, 4)},
            w=rand(2, 3, kernel),
        )
        for kernel, stride, extra, padding in itertools.product(
            (1, 2, 4), (1, 2, 3), (0, 1), paddings
        )
    ]
    assert sum(ran) > len(ran) / 2


@pytest.mark.parametrize("scale", [0.6, 0.7, 1 / 3, 1.1, 2.3])
@pytest.mark.parametrize("mode", ["half_pixel", "tf_crop_and_resize"])
def test_resize_by_scales(scale, mode):
    for size in (9, 10, 32, 640):
        assert assert_known(
            f'y = Resize<coordinate_transformation_mode="{mode}">(x, roi, s)',
            {"x": rand(1, size)},
            roi=f32([0, 0.25, 1, 0.75]),
            s=f32([1, scale]),
        )


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_resize_that_keeps_the_aspect_ratio(policy):
    for shape in ((10, 25), (7, 3), (480, 641)):
        text = f'y = Resize<keep_aspect_ratio_policy="{policy}">(x, , , s)'
        assert assert_known(text, {"x": rand(*shape)}, s=i64([13, 5]))


@pytest.mark.parametrize("end", [I64_MAX, 2**31 - 1])
@pytest.mark.parametrize("start", [-1, 2, 9])
def test_backward_slice_to_an_open_end(start, end):
    constants = {"a": i64([start]), "b": i64([end]), "axis": i64([0]), "step": i64([-2])}
    assert assert_known("y = Slice(x, a, b, axis, step)", {"x": rand(6)}, **constants)


def _floats(count):
    return f"[{','.join(['0.5'] * count)}]"


def _tree(prefix):
    return f"""nodes_treeids=[0], nodes_nodeids=[0], nodes_featureids=[0], nodes_modes=["LEAF"], nodes_values=[0.0],
        nodes_truenodeids=[0], nodes_falsenodeids=[0], {prefix}_treeids=[0], {prefix}_nodeids=[0], {prefix}_ids=[0], {prefix}_weights=[1.0]"""


def _svm(classes, probabilities):
    pairs = classes * (classes - 1) // 2
    return f"""SVMClassifier<classlabels_ints={list(range(classes))}, vectors_per_class={[1] * classes}, rho={_floats(pairs)},
        support_vectors={_floats(2 * classes)}, coefficients={_floats(classes * (classes - 1))}, kernel_params=[1.0,0.0,1.0]
        {f", prob_a={_floats(pairs)}, prob_b={_floats(pairs)}" * probabilities}>(x)"""


@pytest.mark.parametrize("shape", [(3, 2), (2,)])
@pytest.mark.parametrize(
    ("results", "node"),
    [
        ("y", f"LinearRegressor<coefficients={_floats(2)}, intercepts=[0.5]>(x)"),
        ("y", f"LinearRegressor<coefficients={_floats(8)}, targets=4>(x)"),
        ("y", f"SVMRegressor<coefficients={_floats(2)}, rho=[0.5], kernel_params=[1.0,0.0,1.0]>(x)"),
        ("y", f"TreeEnsembleRegressor<n_targets=4, {_tree('target')}>(x)"),
        ("y", "ArrayFeatureExtractor(x, picks)"),
        ("y", "FeatureVectorizer<inputdimensions=[2,3]>(x, x)"),
        ("y", "LabelEncoder<keys_floats=[1.0], values_int64s=[1]>(x)"),
        ("y", "OneHotEncoder<cats_int64s=[0,1,2,3]>(x)"),
        ("y", "Scaler<offset=[1.0], scale=[2.0]>(x)"),
        ("l, y", f"LinearClassifier<coefficients={_floats(2)}, intercepts=[0.5], classlabels_ints=[0,1]>(x)"),
        ("l, y", f'LinearClassifier<coefficients={_floats(6)}, intercepts={_floats(3)}, classlabels_strings=["a","b","c"]>(x)'),
        ("l, y", f"TreeEnsembleClassifier<classlabels_int64s=[0,1], {_tree('class')}>(x)"),
        *(("l, y", _svm(classes, probabilities)) for classes in (2, 4) for probabilities in (0, 1)),
    ],
)  # fmt: skip
def test_classical_models(shape, results, node):
    text = f"{results} = ai.onnx.ml.{node}"
    ran = assert_known(text, {"x": rand(*shape)}, 18, ML, picks=i64([[0, 1], [1, 1]]))
    assert ran or (node.startswith("Tree") and len(shape) == 1)


def test_a_mapped_category_keeps_its_shape():
    text = 'y = ai.onnx.ml.CategoryMapper<cats_strings=["a"], cats_int64s=[1]>(x)'
    assert assert_known(text, {"x": np.array([["a", "b"]], object)}, 18, ML)
