"""BatchedEmbeddingBag's kernels against numpy."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest
from onnx import helper

from onnxopt import jagged
from tests.jagged import bag_cases
from tests.jagged.bag_cases import KINDS, assert_same_numbers

EVERY_BITS = pytest.mark.parametrize("bits", [32, 16, 8, 4])
EVERY_KIND = pytest.mark.parametrize(("mode", "weighted"), KINDS)


@dataclass
class Layout:
    key_count: int
    bits: list
    keys: list
    feature_tables: list
    modes: list

    def model(self, case, bodies=False):
        """Every operand is an input of unknown shape."""
        tables = [name for name in case if name.startswith("table")]
        weights = "weights" if "weights" in case else None
        node = jagged.batched_bag_node(
            "indices", "offsets", tables, "pooled", weights=weights, **vars(self)
        )
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
            for name, array in case.items()
        ]
        output = helper.make_tensor_value_info("pooled", 1, None)
        model = helper.make_model(
            helper.make_graph([node], "bags", inputs, [output]),
            ir_version=10,
            opset_imports=[helper.make_opsetid("", 18)],
        )
        jagged.add_bodies(model)
        if not bodies:
            del model.functions[:]
        return model

    def load(self, engine, case, threads=3):
        session = engine.session(self.model(case, bodies=not engine.library), threads)
        return lambda feed: session.run(None, feed)[0]

    def case(self, lengths, widths, weighted=False, seed=0):
        """The numbers are so coarse that sums are exact in any order."""
        random = np.random.default_rng(seed)
        offsets = np.cumsum([0, *lengths], dtype=np.int64)
        case = {"indices": random.integers(0, 20, offsets[-1]), "offsets": offsets}
        if weighted:
            case["weights"] = np.float32(random.integers(-8, 9, offsets[-1]) / 4)
        for t, (bits, width) in enumerate(zip(self.bits, widths, strict=True)):
            if bits > 8:
                table = (random.integers(-512, 513, (20 + t, width)) / 8).astype(f"f{bits // 8}")
            else:
                header = (random.integers(-8, 9, (20 + t, 2)) / 4).astype("<f2").view(np.uint8)
                codes = random.integers(0, 256, (20 + t, width * bits // 8), np.uint8)
                table = np.hstack([header, codes])
            case[f"table{t}"] = table
        return case

    def reference(self, case):
        batch = (len(case["offsets"]) - 1) // self.key_count
        blocks = []
        for key, t, mode in zip(self.keys, self.feature_tables, self.modes, strict=True):
            table = decoded(case[f"table{t}"], self.bits[t])
            offsets = case["offsets"][key * batch :][: batch + 1]
            blocks.append(bag_cases.reference(case | {"table": table, "offsets": offsets}, mode))
        return np.hstack(blocks)


def decoded(table, bits):
    if bits > 8:
        return table.astype(np.float32)
    scale, bias = table[:, :4].copy().view("<f2").astype(np.float32).T[..., None]
    codes = table[:, 4:]
    if bits == 4:
        codes = np.dstack([codes & 15, codes >> 4]).reshape(len(table), 2 * codes.shape[1])
    with np.errstate(invalid="ignore"):
        return codes * scale + bias


def twice(bits, mode="sum"):
    """Two tables of a kind, so that the second block of columns starts anywhere."""
    return Layout(2, [bits] * 2, [0, 1], [0, 1], [mode] * 2)


# Key 1 and table 4 are not read, keys 0 and 2 are read twice, and so is table 3.
MIXED = Layout(
    4, [32, 16, 8, 4, 32], [2, 0, 0, 3, 2], [3, 2, 1, 0, 3], ["max", "mean", "sum", "max", "sum"]
)
SUMMED = replace(MIXED, modes=["sum"] * 5)
ODD, ALIGNED = [3, 21, 7, 38, 1], [16, 8, 132, 24, 4]


def test_an_example_worked_out_by_hand(engine):
    scale_2_bias_1 = [0x00, 0x40, 0x00, 0x3C]
    case = {
        "indices": np.int64([0, 1, 1, 0, 0]),
        "offsets": np.int64([0, 2, 2, 3, 5]),
        "table0": np.uint8([[*scale_2_bias_1, 0x21], [*scale_2_bias_1, 0xF0]]),
        "table1": np.uint8([[*scale_2_bias_1, 200], [*scale_2_bias_1, 3]]),
        "table2": np.float16([[2048], [1]]),
    }
    layout = Layout(2, [4, 8, 16], [0, 1, 0], [0, 1, 2], ["mean", "sum", "sum"])
    wanted = np.float32([[2, 18, 7, 2049], [0, 0, 802, 0]])
    assert_same_numbers(layout.load(engine, case)(case), wanted)
    assert_same_numbers(layout.reference(case), wanted)


@EVERY_KIND
@EVERY_BITS
def test_widths_around_every_vector_and_panel(kernel, bits, mode, weighted):
    layout = twice(bits, mode)
    run = layout.load(kernel, layout.case([], [2, 2], weighted))
    widths = [0, *range(1, 11), 15, 16, 17, 18, 24, 31, 40, 50, 64, 66, 121, 128, 130, 256, 303]
    for pair in zip(widths, widths[::-1], strict=True):
        case = layout.case([3, 0, 41, 1, 7, 2], pair, weighted, seed=pair[0])
        assert_same_numbers(run(case), layout.reference(case))


@pytest.mark.sampled(5)
@pytest.mark.parametrize("widths", [ODD, ALIGNED])
@pytest.mark.parametrize("weighted", [False, True])
def test_mixed_tables_and_repeated_keys_at_any_batch_size(engine, widths, weighted):
    """The last two have several tasks on the CPU, and pieces of long bags on the GPU."""
    layout, random = SUMMED if weighted else MIXED, np.random.default_rng(0)
    run = layout.load(engine, layout.case([], widths, weighted))
    for batch, longest in (0, 1), (1, 1), (1, 4), (3, 1), (5, 3), (150, 12), (2, 2000):
        case = layout.case(random.integers(0, longest, 4 * batch), widths, weighted)
        assert_same_numbers(run(case), layout.reference(case))


@pytest.mark.parametrize("indices", [np.int32, np.int64])
@pytest.mark.parametrize("offsets", [np.int32, np.int64])
def test_every_combination_of_integers(kernel, indices, offsets):
    case = MIXED.case([40, 0, 9, 2] * 2, ODD)
    case |= {"indices": case["indices"].astype(indices), "offsets": case["offsets"].astype(offsets)}
    assert_same_numbers(MIXED.load(kernel, case)(case), MIXED.reference(case))


@pytest.mark.slow
def test_hundreds_of_tables(kernel):
    every = [*range(300)]
    layout = Layout(300, [32, 16, 8, 4] * 75, every[::-1], every, ["sum", "mean", "max"] * 100)
    case = layout.case([2, 0, 5] * 200, [t % 40 for t in every])
    assert_same_numbers(layout.load(kernel, case)(case), layout.reference(case))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("mode", ["sum", "max"])
def test_any_scale_and_bias_is_decoded_exactly(kernel, bits, mode):
    """Random bytes give subnormal ones and NaNs too. A bag of one row leaves nothing to round."""
    layout, random = twice(bits, mode), np.random.default_rng(0)
    case = {"indices": np.arange(1000), "offsets": np.arange(1001)}
    for t, width in enumerate([16, 3]):
        case[f"table{t}"] = random.integers(0, 256, (1000, 4 + width), np.uint8)
        case[f"table{t}"][::99, :2] = [0x00, 0x7C]  # an infinite scale
    assert_same_numbers(layout.load(kernel, case)(case), layout.reference(case))


def test_rounding_does_not_depend_on_the_threads(kernel):
    random = np.random.default_rng(0)
    case = SUMMED.case([5000, *random.integers(0, 40, 399)], ALIGNED, weighted=True)
    case["weights"] = random.random(len(case["weights"]), np.float32)
    first, *others = (SUMMED.load(kernel, case, threads)(case) for threads in (1, 2, 5))
    np.testing.assert_allclose(first, SUMMED.reference(case), rtol=1e-4, atol=1e-2)
    for other in others:
        assert_same_numbers(other, first)


def test_one_session_serves_several_threads(kernel):
    cases = [MIXED.case([i, 3 * i, 500, 1], ODD, seed=i) for i in range(8)]
    with ThreadPoolExecutor(4) as threads:
        for case, found in zip(
            cases, threads.map(MIXED.load(kernel, cases[0]), cases), strict=True
        ):
            assert_same_numbers(found, MIXED.reference(case))


def test_keys_that_are_not_read_are_not_checked(kernel):
    case = MIXED.case([2, 1, 3, 3, 1, 0, 4, 2], ODD)
    case["indices"][3:9] = -1
    case["offsets"][3] = -(2**62)
    assert_same_numbers(MIXED.load(kernel, case)(case), MIXED.reference(case))


def refusal(message):
    return pytest.raises(Exception, match=f"BatchedEmbeddingBag: {message}")


@pytest.mark.parametrize("length", [2, 3000])
@pytest.mark.parametrize(
    ("name", "bag", "value", "message"),
    [
        ("indices", 0, 22, "feature 1: {item}, out of range for 22 rows"),
        ("indices", 1, 21, "feature 2: {item}, out of range for 21 rows"),
        ("indices", 5, -1, "feature 0: {item}, out of range for 23 rows"),
        ("indices", 7, 2**32, "feature 3: {item}, out of range for 20 rows"),
        ("offsets", 0, -1, "key 0: {item}, out of range"),
        ("offsets", 5, 1, r"key 2: {item}, but offsets\[4\] is"),
        ("offsets", 8, 2**63 - 1, "key 3: {item}, out of range"),
    ],
)
def test_bad_data_is_named_and_the_session_goes_on(kernel, length, name, bag, value, message):
    good = MIXED.case([length] * 8, ODD)
    bad, at = good | {name: good[name].copy()}, bag if name == "offsets" else bag * length + 1
    bad[name][at] = value
    run = MIXED.load(kernel, good)
    with refusal(message.format(item=rf"{name}\[{at}\] is {value}")):
        run(bad)
    assert_same_numbers(run(good), MIXED.reference(good))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offsets": np.arange(4)}, "offsets describe 3 bags, which 4 keys cannot share equally"),
        ({"offsets": np.int64([])}, "offsets must be 1-D and not empty"),
        ({"indices": np.zeros((4, 1), np.int64)}, "indices must be 1-D"),
        ({"weights": np.ones(5, np.float32)}, "weights must be 1-D and as long as indices"),
        ({"table0": np.ones(30, np.float32)}, r"table 0 must be 2-D, but has shape \[30\]"),
        ({"table0": np.ones((30, 2), np.float16)}, "table 0 must be float, since it has 32 bits"),
        ({"table1": np.ones((30, 8), np.uint8)}, "table 1 must be float16"),
        ({"table2": np.ones((30, 8), np.int8)}, "table 2 must be uint8"),
        ({"table3": np.ones((30, 3), np.uint8)}, "table 3 must be 2-D, with 4 bytes of scale"),
        ({"table3": np.ones((0, 4), np.uint8)}, "feature 0: .* out of range for 0 rows"),
        ({"table2": np.ones((0, 9), np.uint8)}, "feature 1: .* out of range for 0 rows"),
    ],
)
def test_bad_operands_are_named(kernel, changes, message):
    case = SUMMED.case([1] * 4, ODD) | changes
    with refusal(message):
        SUMMED.load(kernel, case)(case)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("key_count", None, "key_count must be an int of at least 1"),
        ("key_count", 0, "key_count must be an int of at least 1"),
        ("key_count", 3, r"keys\[3\] is 3, but must be from 0 to 2"),
        ("keys", None, "keys must be a list of ints"),
        ("keys", 1, "keys must be a list of ints"),
        ("tables", [0, 1, 2, 3, 5], r"tables\[4\] is 5, but must be from 0 to 4"),
        ("tables", [0, 1], "tables has 2 items, but keys has 5"),
        ("modes", [0, -1, 0, 0, 0], r"modes\[1\] is -1, but must be from 0 to 2"),
        ("modes", [0, 0, 2, 0, 0], r"weights need mode 'sum', but modes\[2\] is 2"),
        ("bits", [32, 16, 8, 2, 32], r"bits\[3\] is 2, but must be 32, 16, 8 or 4"),
        ("bits", [32, 16, 8, 4], "bits has 4 items, but there are 5 tables"),
    ],
)
def test_bad_attributes_are_named(kernel, name, value, message):
    """Past the checks of `batched_bag_node`."""
    case = SUMMED.case([1] * 4, ODD, weighted=True)
    model = SUMMED.model(case)
    attributes = model.graph.node[0].attribute
    attributes.remove(next(attribute for attribute in attributes if attribute.name == name))
    if value is not None:
        attributes.append(helper.make_attribute(name, value))
    with refusal(message):
        kernel.session(model).run(None, case)


def test_the_kernel_wins_over_the_body(kernel):
    case = MIXED.case([1] * 4, ODD) | {"indices": np.int64([0, 0, 0, 99])}
    with refusal(r"feature 3: indices\[3\] is 99"):
        kernel.session(MIXED.model(case, bodies=True)).run(None, case)
