"""The sizes and contents that the check feeds, and the differences that only they show."""

import numpy as np
import pytest

import onnxopt
from onnxopt.fitting.interface import InterfaceOptions
from onnxopt.optimizer.checking import ResultCheck
from onnxopt.optimizer.transform import Transform
from onnxopt.rewrite.rules import RuleSet
from onnxopt.rewrite.target import Target
from onnxopt.storage.reader import read_model
from onnxopt.verification import search
from onnxopt.verification.inputs.generate import LEVELS, make_feed
from onnxopt.verification.inputs.roles import find_roles
from onnxopt.verification.inputs.sizes import defies_declaration
from onnxopt.verification.isolation import worker
from onnxopt.verification.verdict import Settings
from tests.support import f32, i64, model, rand

pytestmark = pytest.mark.sampled(5)


def fed(source, interface=None, **settings):
    transform = Transform(
        source, None, interface or InterfaceOptions(), Target(), None, RuleSet(), frozenset()
    )
    with worker(keep=True) as remote:
        return list(ResultCheck(remote, transform, transform.read(), Settings(**settings)).feeds())


def shapes(source, **settings):
    return [{name: x.shape for name, x in feed.items()} for feed in fed(source, **settings)]


def verdicts(a, b, **options):
    return onnxopt.verify(a, a, **options).verdict, onnxopt.verify(a, b, **options).verdict


def with_row_changed(table, row):
    changed = table.copy()
    changed[row] += 1
    return changed


def test_the_feeds_of_a_cut_model_are_the_users_and_generated_ones():
    source = model("(float[N,4] x) => (float[N,4] y) { t = Neg(x)  y = Abs(t) }")
    own, *generated = fed(source, InterfaceOptions(inputs=["t"]), feed={"x": rand(11, 4)})
    np.testing.assert_array_equal(own["t"], -rand(11, 4))
    assert [list(feed) for feed in generated] == [["t"]] * 4


class TestRealisticSizes:
    POSITIONS = """(int64[B,S] ids) => (float[B,S,WIDTH] y) { e = Gather(words, ids)
        n = Shape<start=1>(ids)  p = Slice(places, zero, n)  y = Add(e, p) }"""

    def positions(self, places, words=10):
        text = self.POSITIONS.replace("WIDTH", str(width := places.shape[1]))
        return model(text, words=rand(words, width), places=places, zero=i64([0]))

    @pytest.mark.parametrize(("limit", "row"), [(2048, 519), (512, 511), (256, 130), (128, 127), (77, 76), (40, 31)])  # fmt: skip
    def test_tokens_go_as_far_as_the_model_allows(self, limit, row):
        places = rand(limit, 16)
        a, b = self.positions(places), self.positions(with_row_changed(places, row))
        assert verdicts(a, b) == ("agree", "differ")

    @pytest.mark.parametrize(
        ("declared", "body", "largest"),
        [
            ("float[N,3,H,W] x", "y = Conv(x, kernel)", (1, 3, 256, 320)),
            ("float[N,1,T] x", "y = Conv(x, taps)", (1, 1, 16000)),
            ("float[T,batch,4096] x", "y = Neg(x)", (131, 1, 4096)),
            ("float[N,4096] x", "y = Neg(x)", (131, 4096)),
            ("float[N,3,224,224] x", "y = Neg(x)", (3, 3, 224, 224)),
        ],
    )
    def test_each_kind_of_input_has_its_own(self, declared, body, largest):
        source = model(f"({declared}) => (y) {{ {body} }}", kernel=rand(4, 3, 1, 1), taps=rand(2, 1, 1))  # fmt: skip
        assert max((each["x"] for each in shapes(source)), key=np.prod) == largest

    def test_a_long_sum_over_a_photo_loses_digits(self):
        text = "(float[N,H,W,3] x) => (float[N,3] y) {{ {} }}"
        axes = {"w": i64([2]), "h": i64([1]), "hw": i64([1, 2])}
        a = model(text.format("a = ReduceMean<keepdims=0>(x, w)  y = ReduceMean<keepdims=0>(a, h)"), **axes)  # fmt: skip
        b = model(text.format("y = ReduceMean<keepdims=0>(x, hw)"), **axes)
        assert verdicts(a, b) == ("agree", "differ")

    def test_sizes_that_would_take_all_memory_are_left_for_smaller_ones(self, monkeypatch):
        monkeypatch.setattr(search, "_MOST_GROWTH", 32 << 20)
        source = model(
            """(float[N] x) => (y) { s = Shape(x)  size = Concat<axis=0>(s, s, s, s)
            all = Expand(x, size)  y = ReduceMax(all) }"""
        )
        assert max(each["x"][0] for each in shapes(source)) in (16, 64)

    def test_a_ranking_that_rounding_decides_raises_no_alarm(self):
        """Above a hundred rows, the scores differ by little more than one step."""
        text = """(float[N] x) => (y) {{ n = Shape(x)  many = Greater(n, hundred)  k = Where(many, tiny, one)
            s = Mul(x, k)  t = Add(s, one)  {}  v, i = TopK(u, n)  y = Gather(x, i) }}"""
        numbers = {"hundred": i64(100), "tiny": f32(1e-7), "one": f32(1), "three": f32(3)}
        ways = "d = Mul(x, x)  e = Div(d, x)  f = Div(e, x)  u = Mul(t, f)", "u = Mul(t, three)"
        a, b = (model(text.format(way), **numbers) for way in ways)
        found = onnxopt.verify(a, b)
        assert found and found.detail.endswith("x[520], where rounding decides it: y")


class TestCheckShape:
    TEXT = """(int64[B,S] ids, int64[B,S] mask, float[?,?,2] extra) => (y) { n = Shape<start=1>(ids)
        p = Slice(places, zero, n)  i = Add(ids, mask)  f = Cast<to=1>(i)  r = ReduceSum<keepdims=0>(extra, last)  y = Sum(f, p, r) }"""

    def source(self, change=0):
        places = rand(5000) + change * (np.arange(5000) == 3000)
        return model(self.TEXT, places=f32(places), zero=i64([0]), last=i64([2]))

    @pytest.mark.parametrize("asked", ["ids:3,4000", "ids=3x4000", {"mask": [3, 4000]}])
    def test_the_other_inputs_follow(self, asked):
        wanted = {"ids": (3, 4000), "mask": (3, 4000), "extra": (3, 4000, 2)}
        assert shapes(self.source(), check_shape=asked)[-1] == wanted

    def test_it_finds_what_only_that_size_shows(self):
        a, b = self.source(), self.source(change=100)
        assert onnxopt.verify(a, b)
        assert verdicts(a, b, check_shape="ids:?,4000") == ("agree", "differ")

    def test_it_adds_to_a_feed_and_is_named(self):
        feed = {"ids": np.zeros((2, 3), np.int64)}
        found = onnxopt.optimize(self.source(), feed=feed, check_shape="ids:1,9").report
        assert found["verification"]["detail"].startswith("on 1 given input and 1 generated input, with ids[1, 9]")  # fmt: skip

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"check_shape": "idz:1,5"}, "no such input; did you mean 'ids'"),
            ({"check_shape": "ids:5"}, "it has 2 dims, not 1"),
            ({"check_shape": "extra:1,5,3"}, "axis 2 is fixed at 2"),
            ({"check_shape": "ids:2,5", "dim": "B=1"}, "axis 0 is fixed at 1"),
            ({"check_shape": "ids:1,6000"}, "cannot run at --check-shape: .*Sum"),
            ({"check_shape": "ids:1,99999999999"}, "would be too large"),
            ({"check_shape": ["ids:1,5", "ids:1,6"]}, "--check-shape gives 'ids' two shapes"),
            ({"check_shape": "ids:1,5", "verify": False}, "--no-verify leaves nothing"),
        ],
    )
    def test_a_bad_one_is_named(self, options, message):
        with pytest.raises(onnxopt.InputError, match=message):
            onnxopt.optimize(self.source(), **options)


class TestDimNames:
    DECODER = """(float[1,seq,4] x, float[1,seq,4] old, float[1,seq] keep) => (float[1,?,4] y) {
        all = Concat<axis=1>(old, x)  column = Unsqueeze(keep, last)  y = Mul(all, column) }"""

    def test_a_mask_spans_the_cache_and_the_tokens_of_its_name(self):
        source = model(self.DECODER, last=i64([2]))
        lengths = [[shape[1] for shape in each.values()] for each in shapes(source)]
        assert lengths[0] == [5, 3, 8]
        assert lengths[-1][0] > 100

    @pytest.mark.parametrize(
        ("asked", "lengths"),
        [("x:1,7,4", [7, 3, 10]), (["x:1,1,4", "old:1,200,4"], [1, 200, 201]), (["x:1,2,4", "keep:1,50"], [2, 48, 50])],
    )  # fmt: skip
    def test_a_cache_and_its_mask_follow_what_is_asked(self, asked, lengths):
        last = shapes(model(self.DECODER, last=i64([2])), check_shape=asked)[-1]
        assert [shape[1] for shape in last.values()] == lengths

    @pytest.mark.parametrize(
        ("right", "wrong"),
        [
            ("y = Shape(z)", "y = Shape(x)"),
            ("s = Shape(z)  y = Expand(x, s)", "y = Identity(x)"),
            ("a = Shape(x)  b = Shape(z)  y = Max(a, b)", "y = Shape(x)"),
            ("a = Shape(x)  b = Shape(z)  y = Min(a, b)", "y = Shape(x)"),
        ],
    )
    def test_dims_of_one_name_get_different_sizes_unless_they_are_trusted(self, right, wrong):
        a, b = (model(f"(float[N,M] x, float[N,M] z) => (y) {{ {body} }}") for body in (right, wrong))  # fmt: skip
        assert verdicts(a, b) == ("agree", "differ")
        assert "--trust-dim-names" in onnxopt.verify(a, b).detail
        assert onnxopt.verify(a, b, trust_dim_names=True).detail == "on 4 generated inputs"

    def test_a_feed_may_defy_the_names(self):
        a, b = (model(f"(float[N] x, float[N] z) => (y) {{ y = Shape({n}) }}") for n in "xz")
        assert verdicts(a, b, feed={"x": rand(2), "z": rand(3)}) == ("agree", "differ")

    @pytest.mark.parametrize("feed", [None, {"k": i64([1])}])
    def test_a_scalar_is_fed_as_one_element_too(self, feed):
        text = "(int64 k, float[N,4] voices) => (y) {{ i = {}  y = Gather(voices, i) }}"
        a, b = (model(text.format(i), none=i64([])) for i in ("Reshape(k, none)", "Identity(k)"))
        assert verdicts(a, b, feed=feed) == ("agree", "differ")
        assert onnxopt.verify(a, b, trust_dim_names=True)

    def test_buffers_that_onnxruntime_shares_by_name_raise_no_alarm(self):
        text = "(float[N,64] x, float[N,64] z) => (y, w) {{ {}  w = Neg(c) }}"
        a = model(text.format("y = ReduceSumSquare(x)  c = Sin(z)"))
        b = model(text.format("a = Mul(x, x)  y = ReduceSum(a)  o = Mul(y, zero)  p = Expand(o, one)  q = Add(z, p)  c = Sin(q)"), zero=f32(0), one=i64([1, 1]))  # fmt: skip
        feed = {"x": rand(2, 64), "z": rand(4, 64)}
        assert "re-use buffer" in onnxopt.verify(a, b, feed=feed).detail
        assert onnxopt.verify(a, b) and onnxopt.verify(b, a)


class TestIds:
    @pytest.mark.parametrize(
        "lookup",
        [
            "y = Gather(t, ids)",
            "i = Add(ids, k)  y = Gather(t, i)",
            "i = Sub(ids, k)  y = Gather(t, i)",
            "i = Sub(ids, k)  j = Clip(i, zero, top)  y = Gather(t, j)",
            "i = Mod(ids, rows)  y = Gather(t, i)",
            "p = Less(ids, zero)  i = Where(p, zero, ids)  y = Gather(t, i)",
            "i = Add(ids, offsets)  y = Gather(t, i)",
            "h = Cast<to=1>(t)  y = Gather(h, ids)",
        ],
    )
    @pytest.mark.parametrize("row", [0, 12_345, 19_999])
    def test_every_row_is_reached(self, lookup, row):
        numbers = {"k": i64(5000), "zero": i64(0), "top": i64(19_999), "rows": i64(20_000), "offsets": i64([0, 7000, 15_000])}  # fmt: skip
        a, b = (
            model(f"(int64[B,3] ids) => (y) {{ {lookup} }}", t=table, **numbers)
            for table in (rand(20_000, 2), with_row_changed(rand(20_000, 2), row))
        )
        assert verdicts(a, b) == ("agree", "differ")

    @pytest.mark.parametrize("dtype", ["int64", "float"])
    def test_each_column_has_its_own_table(self, dtype):
        source = model(
            f"""({dtype}[B,2] x) => (y) {{ ids = Cast<to=7>(x)  i, j = Split<axis=1, num_outputs=2>(ids)
            a = Gather(small, i)  b = Gather(large, j)  y = Add(a, b) }}""",
            small=rand(7, 2), large=rand(9000, 2),
        )  # fmt: skip
        ids = fed(source)[-1]["x"]
        assert set(ids[:, 0]) == set(range(7))
        assert (ids[:, 1].min(), ids[:, 1].max()) == (0, 8999)

    def test_each_key_of_a_jagged_input_has_its_own_table(self):
        def bags(large):
            source = model(
                """(int64[I] values, int64[2,B] lengths) => (float[B,4] y) { sizes = ReduceSum<keepdims=0>(lengths, one)
                v0, v1 = Split(values, sizes)  p = Pad(lengths, pads)  o = CumSum(p, k1)  o0 = Gather(o, k0)  o1 = Gather(o, k1)
                y = Concat<axis=1>(y0, y1) }""",
                one=i64([1]), pads=i64([0, 1, 0, 0]), k0=i64(0), k1=i64(1), t0=rand(10, 2), t1=large,
            )  # fmt: skip
            for k in (0, 1):
                node = onnxopt.jagged.embedding_bag_node(f"t{k}", f"v{k}", f"o{k}", f"y{k}")
                source.graph.node.insert(6, node)
            onnxopt.jagged.add_bodies(source)
            return source

        large = rand(50_000, 2)
        assert verdicts(bags(large), bags(with_row_changed(large, 31_416))) == ("agree", "differ")

    def test_a_lookup_in_a_function_is_found(self):
        source = model(
            """(int64[N] ids) => (y) { y = my.Embed(t, ids) }
            <domain: "my", opset_import: ["": 18]> Embed (w, i) => (e) { e = Gather(w, i) }""",
            domains={"my": 1}, t=rand(9000, 2),
        )  # fmt: skip
        assert fed(source)[-1]["ids"].max() == 8999


@pytest.mark.parametrize(
    ("declared", "body", "role"),
    [
        ("int64[B,S] masked_ids", "y = Gather(t, masked_ids)", None),
        ("int64[B] lengths", "y = Gather(t, lengths)", None),
        ("float[B,4] mask_features", "y = MatMul(mask_features, t)", None),
        ("float[B,T,4] past_values", "y = MatMul(past_values, t)", None),
        ("int64[B,S] a", "f = Cast<to=1>(a)  h = Sub(one, f)  y = Mul(h, low)", "mask"),
        ("float[B,1,S] a", "h = Sub(one, a)  y = Mul(h, low)", "mask"),
        ("int64[B,S] a", "h = Equal(a, zero)  y = Where(h, low, one)", "mask"),
        ("int64[B] a", "r = Range(zero, ten, step)  u = Unsqueeze(a, last)  y = Less(r, u)", "length"),
        ("float[B,P,4] a, float[B,S,4] x", "y = Concat<axis=1>(a, x)", "cache"),
        ("int64[B,S] a", "f = Cast<to=1>(a)  y = Sin(f)", "position"),
    ],
)  # fmt: skip
def test_a_role_comes_from_the_graph_before_the_name(declared, body, role):
    numbers = {"t": rand(4, 4), "one": f32(1), "low": f32(-1e9), "zero": i64(0), "ten": i64(10), "step": i64(1), "last": i64([1])}  # fmt: skip
    source = model(f"({declared}) => (y) {{ {body} }}", **numbers)
    assert find_roles(read_model(source)[0]).of.get(source.graph.input[0].name) == role


def test_a_mask_by_name_alone_gets_other_numbers_too():
    text = "(float[B,S] x, float[B,S] mask) => (y) {{ {}  y = Mul(x, m) }}"
    a, b = (model(text.format(m)) for m in ("m = Identity(mask)", "m = Mul(mask, mask)"))
    assert verdicts(a, b) == ("agree", "differ")


def test_inputs_that_are_all_refused_are_made_once_a_level(monkeypatch):
    made = []
    monkeypatch.setattr(search, "make_feed", lambda *own: made.append(own) or make_feed(*own))
    source = model("(float[4,8] x) => (y) { n = NonZero(x)  y = Reshape(n, size) }", size=i64([7]))
    assert onnxopt.verify(source, source).verdict == "not_checked"
    assert len(made) <= 2 * len(LEVELS)
    monkeypatch.setattr(search, "_SECONDS", 0)
    monkeypatch.setattr(search, "_SLOWNESS", 0)
    made.clear()
    assert onnxopt.verify(source, source).verdict == "not_checked"
    assert len(made) == 2


def test_a_scalar_with_an_axis_defies_the_declaration():
    inputs = model("(float x) => (y) { y = Neg(x) }").graph.input
    assert [defies_declaration(inputs, {"x": shape}) for shape in ((), (1,))] == [False, True]
