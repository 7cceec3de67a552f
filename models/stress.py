"""Generate models that expose work which outgrows the graph, or weights held in memory."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper, parser

from onnxopt.ir.importer import node_protos

WIDTH = 4096


def constants(count: int, target: Path) -> None:
    """Write `count` small Constant nodes of one dtype and shape, half of them repeats."""
    nodes, last = [], "x"
    for i in range(count):
        value = numpy_helper.from_array(np.array([3, 5, 7, i % (count // 2) + 2], np.int64))
        nodes.append(helper.make_node("Constant", [], [f"c{i}"], value=value))
        nodes.append(helper.make_node(("Add", "BitwiseXor")[i % 2], [last, f"c{i}"], [f"t{i}"]))
        last = f"t{i}"
    _save(nodes, TensorProto.INT64, 4, target)


def twins(count: int, target: Path) -> None:
    """Write two equal chains of `count` / 2 nodes, which merge only link by link."""
    length = count // 2
    nodes = [
        helper.make_node(("Sin", "Tanh")[i % 2], [f"{side}{i - 1}" if i else "x"], [f"{side}{i}"])
        for side in "ab"
        for i in range(length)
    ]
    nodes.append(helper.make_node("Add", [f"a{length - 1}", f"b{length - 1}"], ["sum"]))
    _save(nodes, TensorProto.FLOAT, 4, target)


def external(count: int, target: Path) -> None:
    """Write `count` layers of 64 MiB with one data file. Every fourth weight is the same."""
    data, nodes, weights, last = Path(f"{target}.data"), [], [], "x"
    with data.open("wb") as file:
        for i in range(count):
            random = np.random.default_rng(i if i % 4 else 0)
            array = random.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(64)
            weight = TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=array.shape)
            weight.data_location = TensorProto.EXTERNAL
            place = {"location": data.name, "offset": file.tell(), "length": array.nbytes}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            array.tofile(file)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [last, weight.name], [f"m{i}"]))
            nodes.append(helper.make_node("Tanh", [f"m{i}"], [last := f"t{i}"]))
    _save(nodes, TensorProto.FLOAT, WIDTH, target, weights)


def _save(
    nodes: list[NodeProto],
    dtype: int,
    width: int,
    target: Path,
    weights: Sequence[TensorProto] = (),
) -> None:
    nodes.append(helper.make_node("Identity", nodes[-1].output, ["y"]))
    x, y = (helper.make_tensor_value_info(name, dtype, ["n", width]) for name in "xy")
    graph = helper.make_graph(nodes, "stress", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    target.write_bytes(model.SerializeToString())


GENERATORS: dict[str, Callable[[int, Path], None]] = {
    generator.__name__: generator for generator in (constants, twins, external)
}


@dataclass(frozen=True)
class Family:
    """A family has graphs of any size, from a text in which [[ ]] repeats what it encloses.

    The repeats count `#` from 0 and `@` from 1. `$` is the size, and `^` counts down to 0.
    """

    size: int  # at which a run is long enough to be timed
    text: str | Callable[[int], str]
    options: dict[str, Any] = field(default_factory=dict)

    def build(self, size: int) -> ModelProto:
        def repeat(match: re.Match[str]) -> str:
            counts = ({"#": i, "@": i + 1, "^": size - 1 - i} for i in range(size))
            copies = (match[1].translate({ord(k): str(n) for k, n in c.items()}) for c in counts)
            return (", " if match[2] else " ").join(copies)

        text = self.text if isinstance(self.text, str) else self.text(size)
        text = re.sub(r"\[\[(.*?)(,?)\]\](?!\])", repeat, text, flags=re.S).replace("$", str(size))
        model = parser.parse_model(f"<ir_version: 10, {_IMPORTS}> g {text}")
        read = {name for node in node_protos(model.graph.node) for name in node.input}
        named = (numpy_helper.from_array(x, name) for name, x in _NAMED.items() if name in read)
        model.graph.initializer.extend(named)
        return model


_IMPORTS = 'opset_import: ["": 18, "my": 1]'
_FUNCTION = f'<domain: "my", {_IMPORTS}>'
_NAMED: dict[str, NDArray[Any]] = {
    **{name: np.array(n) for name, n in {"zero": 0, "one": 1, "two": 2, "last": -1}.items()},
    **{name: np.array([n]) for name, n in {"zeros": 0, "ones": 1, "twos": 2, "flat": -1}.items()},
    "yes": np.array(True),
    "half": np.full(4, 0.5, np.float32),
    "eps": np.array(1e-5, np.float32),
    "unit": np.array(1, np.float32),
    "matrix": np.sin(np.arange(16, dtype=np.float32)).reshape(4, 4),
}
_CHAIN = "(float[N,4] t0, bool[1] c) => (float[?,?] t$)"
_STATIC = "(float[4,4] t0, bool[1] c) => (float[?,?] t$)"
_TWINS = "(float[N,4] x, bool[1] c) => (float[?,?] a$, float[?,?] b$)"
_SEQUENCE = "(float[N] x, int64 k) => (float[?] y)"
_JOINED = "y = ConcatFromSequence<axis=0>(q$)"
_ROUND_TRIP = "q# = SplitToSequence(s#, two)  t@ = ConcatFromSequence<axis=0>(q#)"


def _if(result: str, condition: str, then: str, otherwise: str) -> str:
    branches = (
        f"{side}_branch = b () => (float[] {result}{side}) {{ {result}{side} = {body} }}"
        for side, body in (("then", then), ("else", otherwise))
    )
    return f"{result} = If({condition}) <{', '.join(branches)}>"


def _nested(wrap: str) -> Callable[[int], str]:
    """Nest `wrap`, whose level `#` makes r# of v#, and whose level `@` is the BODY in it."""

    def text(depth: int) -> str:
        body = f"r{depth} = Concat<axis=0>(v{depth}, v{depth})"
        for i in reversed(range(depth)):
            body = wrap.replace("#", str(i)).replace("@", str(i + 1)).replace("BODY", body)
        return f"(float[1] v0, bool[1] c) => (float[?] r0) {{ {body} }}"

    return text


def _fan_of_calls(depth: int) -> str:
    calls = (f"f{i} (x) => (y) {{ h = my.f{i + 1}(x)  y = my.f{i + 1}(h) }}" for i in range(depth))
    bodies = [*calls, f"f{depth} (x) => (y) {{ y = Sin(x) }}"]
    main = "(float[N] x) => (float[N] y) { y = my.f0(x) }"
    return f" {_FUNCTION} ".join([main, *bodies])


FAMILIES = {
    # Each link can be simplified only once the link before it is.
    "sharing and a rule": Family(300, f"""{_TWINS} {{ a0 = Abs(x)  b0 = Abs(x)
        [[a@ = Cos(a#)  w# = Where(c, b#, a#)  b@ = Cos(w#)]] }}"""),
    "sharing and fusing": Family(150, f"""{_TWINS} {{ a0 = Abs(x)  b0 = Abs(x)
        [[a@ = Gemm(a#, matrix, x)  w# = Where(c, b#, a#)  m# = MatMul(w#, matrix)
          b@ = Add(m#, x)]] }}"""),
    "sharing and recomposing": Family(60, f"""{_CHAIN} {{ u0 = Identity(t0)
        [[w# = Where(c, t#, u#)  m# = ReduceMean(t#, flat)  d# = Sub(w#, m#)  p# = Mul(d#, d#)
          v# = ReduceMean(p#, flat)  e# = Add(v#, eps)  r# = Sqrt(e#)  n# = Div(d#, r#)
          t@ = Mul(n#, half)  u@ = LayerNormalization(t#, half)]] }}"""),
    "sharing within a pattern": Family(60, f"""{_CHAIN} {{ u0 = Identity(t0)
        [[m# = ReduceMean(t#, flat)  d# = Sub(t#, m#)  p# = Mul(d#, d#)  v# = ReduceMean(p#, flat)
          e# = Add(v#, eps)  r# = Sqrt(e#)  k# = Sub(u#, m#)  w# = Where(c, d#, k#)
          n# = Div(w#, r#)  t@ = Mul(n#, half)  u@ = LayerNormalization(t#, half)]] }}"""),
    "sharing and sizes": Family(100, f"""{_TWINS} {{ a0 = Abs(x)  b0 = Abs(x)
        [[s# = Sin(a#)  p# = Shape(s#)  e# = Expand(unit, p#)  a@ = PRelu(a#, e#)
          k# = Cos(b#)  q# = Shape(k#)  f# = Expand(unit, q#)  b@ = PRelu(b#, f#)]] }}"""),
    "sharing and expanding": Family(40, f"""{_TWINS} {{ a0 = Abs(x)  b0 = Abs(x)
        [[a@ = Softplus(a#)  w# = Where(c, b#, a#)  b@ = Softplus(w#)]] }}""",
        {"avoid_ops": "Softplus"}),
    "pooling and folding": Family(150, """(float[4] x, bool[1] c) => (float[4] y) { k0 = Neg(half)
        [[a# = Add(k#, half)  n# = Neg(half)  b# = Sub(k#, n#)  k@ = Where(c, a#, b#)]]
        y = Add(x, k$) }"""),
    "folds that decide sizes": Family(60, """(int64[N] x) => (int64[N] y) { k0 = Add(one, two)
        [[r# = Range(zero, k#, one)  k@ = ReduceSum<keepdims=0>(r#)]]  y = Add(x, k$) }"""),
    "folds and branches": Family(100, f"""{_CHAIN} {{ c0 = Not(yes)
        [[t@, c@ = If(c#) <
          then_branch = b () => (float[] s#, bool[] p#) {{ s# = Sin(t#)  p# = Not(c#) }},
          else_branch = b () => (float[] k#, bool[] q#) {{ k# = Cos(t#)  q# = Not(c#) }}>]] }}"""),
    "sizes and branches": Family(60, f"""{_STATIC} {{ [[z# = Size(t#)  c# = Less(zero, z#)
        {_if("s#", "c#", "Sin(t#)", "Concat<axis=0>(t#, t#)")}  {_ROUND_TRIP}]] }}"""),
    "sizes and sequences": Family(60, f"{_STATIC} {{ [[s# = Sin(t#)  {_ROUND_TRIP}]] }}"),
    "sizes and calls": Family(60, f"""{_STATIC} {{ [[s# = my.f(t#)  {_ROUND_TRIP}]] }}
        {_FUNCTION} f (x) => (y) {{ y = Sin(x) }}"""),
    "sizes and loops": Family(40, f"""{_STATIC} {{ [[s# = Loop(two, , t#) <body = b
        (int64 i#, bool g#, float[] v#) => (bool g#, float[] w#) {{ w# = Sin(v#) }}>
        {_ROUND_TRIP}]] }}"""),
    "sizes in loops": Family(30, f"""{_STATIC} {{ [[e#, l# = Loop(one, , c) <body = b
        (int64 i#, bool g#, bool f#) => (bool g#, bool f#, float[] w#) {{
          q# = SplitToSequence(t#, two)  w# = ConcatFromSequence<axis=0>(q#) }}>
        t@ = Squeeze(l#, zeros)]] }}"""),
    "sizes into loops": Family(30, f"""{_STATIC} {{ [[e#, l# = Loop(one, , t#) <body = b
        (int64 i#, bool g#, float[] v#) => (bool g#, float[] v#, float[] w#) {{
          q# = SplitToSequence(v#, two)  w# = ConcatFromSequence<axis=0>(q#) }}>
        t@ = Squeeze(l#, zeros)]] }}"""),
    "sizes and lookahead": Family(30, f"""(float[4,4] t0, bool[1] c) => (float[?,?] t$) {{
        [[{_if("u#", "c", "Sin(t#)", "Unsqueeze(t#, zeros)")}  s# = Concat<axis=0>(u#, matrix)
          q# = SplitToSequence(s#, two)  a# = SequenceAt(q#, zero)  b# = SequenceAt(q#, one)
          t@ = Concat<axis=0>(b#, a#)]] }}"""),
    "folds with onnxruntime": Family(60, f"""{_STATIC} {{ [[h# = Shape(t#)
        f# = Cast<to=1>(h#)  r# = Floor(f#)  i# = Cast<to=7>(r#)  u# = Sin(t#)
        t@ = Reshape(u#, i#)]] }}"""),
    # Wide nodes and wide graphs.
    "a Split joined backwards": Family(1000, """(float[$] x) => (float[$] y) {
        [[p#,]] = Split<num_outputs=$>(x)  y = Concat<axis=0>([[p^,]]) }"""),
    "a Split joined in pairs": Family(500, """(float[$] x) => ([[float[2] y#,]]) {
        [[p#,]] = Split<num_outputs=$>(x)  [[y# = Concat<axis=0>(p#, p^)]] }"""),
    "a Split by computed sizes": Family(1000, """(float[N] x, int64[$] k) => ([[float[?] y#,]]) {
        [[p#,]] = Split(x, k)  [[y# = Concat<axis=0>(p#, p^)]] }"""),
    "a Split that loses its readers": Family(1000, """(float[$] x) => ([[int64[1] y#,]]) {
        [[p#,]] = Split<num_outputs=$>(x)  [[y# = Shape(p#)]] }"""),
    "a Split of a constant": Family(1000, """(float[$] x) => ([[float[$] y#,]]) {
        s = Shape(x)  k = Expand(unit, s)  [[p#,]] = Split<num_outputs=$>(k)
        [[y# = Div(p#, x)]] }"""),
    "a Concat split many times": Family(500, """([[float[2] x#,]]) => ([[float[?] y#,]]) {
        j = Concat<axis=0>([[x#,]])  [[k# = Constant<value_ints=[#, 0, ^, 0]>()]]
        [[a#, b# = Split<num_outputs=2>(j)  y# = Gather(b#, k#)]] }"""),
    "a Concat that grows": Family(500, f"""{_CHAIN} {{
        [[k# = Cast<to=1>(t#)  t@ = Concat<axis=1>(t0, k#)]] }}"""),
    "a Concat that grows by reshapes": Family(200, """(float[4] t0) => (float[?] t$) {
        [[u# = Unsqueeze(t#, zeros)  s# = Squeeze(u#, zeros)  t@ = Concat<axis=0>(s#, t0)]] }"""),
    "a Sum whose operands lose readers": Family(500, """([[float[4] x#,]]) =>
        (float[4] y, [[float[4] z#,]]) { y = Sum([[x#,]])
        [[k# = CastLike(half, x#)  z# = Add(y, k#)]] }"""),
    "many names for one output": Family(2000, """(float[N] x) => ([[float[N] y#,]]) {
        h = Cos(x)  [[y# = Identity(h)]] }"""),
    "many equal outputs": Family(2000, "(float[N] x) => ([[float[N] y#,]]) { [[y# = Cos(x)]] }"),
    "many inputs and outputs": Family(2000, """([[float[N] x#,]]) => ([[float[N] y#,]]) {
        [[y# = Cos(x#)]] }"""),
    "many readers": Family(1000, """(float[N,$] x) => ([[float[N,1] y#,]]) {
        [[a# = Constant<value_ints=[#]>()  b# = Constant<value_ints=[@]>()
          k# = Cast<to=1>(x)  y# = Slice(k#, a#, b#, ones)]] }"""),
    "many slices from the start": Family(30, """(float[500] x) => ([[float[?] y#,]]) {
        [[k# = Constant<value_ints=[@]>()  y# = Slice(x, zeros, k#)]] }"""),
    "many branches": Family(500, f"""{_CHAIN} {{
        [[{_if("t@", "c", "Add(t#, half)", "Cast<to=1>(t#)")}]] }}"""),
    "many functions": Family(400, f"""{_CHAIN} {{ [[t@ = my.f#(t#)]] }}
        [[{_FUNCTION} f# (x) => (y) {{ h = Cast<to=1>(x)  y = my.long(h) }}]]
        {_FUNCTION} long (v0) => (v$) {{ [[v@ = Sin(v#)]] }}"""),
    "many kinds of call": Family(200, f"""{_CHAIN} {{ [[t@ = my.f(t#)]] }}
        {_FUNCTION} f (v0) => (y) {{ [[v@ = Sin(v#)]]  k = Constant<value_ints=[1, 0, 0, 0]>()
          y = Pad(v$, k) }}"""),
    "many inlined calls": Family(400, f"""{_CHAIN} {{ [[t@ = my.f#(t#)]] }}
        [[{_FUNCTION} f# (x) => (y) {{ h = Cast<to=1>(x)  y = Sin(h) }}]]""",
        {"inline_functions": True}),
    "many carried values": Family(1000, """([[float[1] x#,]], float[2] z) => (float[?] y0) {
        [[y#,]] = Loop(two, , [[x#,]]) <body = b (int64 i, bool g, [[float[] v@,]]) =>
        (bool g, [[float[] w#,]]) { v0 = Sin(z)  [[w# = Cos(v#)]] }> }"""),
    # Dims whose expressions grow.
    "broadcasts in one node": Family(1000, """([[float[d#] x#,]]) => (float[?] y) {
        y = Sum([[x#,]]) }"""),
    "broadcasts in a chain": Family(500, """(float[N] t0, [[float[d#] x#,]]) => (float[?,?] y) {
        [[t@ = Add(t#, x#)]]  s = Shape(t$)  k = Concat<axis=0>(flat, s)  y = Reshape(t$, k) }"""),
    "sums of dims": Family(500, """(float[N] t0, [[float[d#] x#,]]) => (float[?] t$) {
        [[s# = Sin(t#)  t@ = Concat<axis=0>(s#, x#)]] }"""),
    "clamped dims": Family(150, """(float[N] t0, [[float[d#] x#,]]) => ([[int32[1] y#,]]) {
        [[k# = Shape(x#)  s# = Slice(t#, ones, k#)  t@ = Sin(s#)  h# = Shape(t@)
          y# = Cast<to=6>(h#)]] }"""),
    "squared dims": Family(300, """(float[N] x) => (float[?] t$) { t0 = Concat<axis=0>(x, x)
        [[h# = Shape(t#)  t@ = Tile(t#, h#)]] }"""),
    "doubled ranks": Family(1000, "(int64[1,1,1] t0) => (int64[] t$) { [[t@ = Gather(t#, t#)]] }"),
    # Nesting.
    "nested loops": Family(7, _nested("""r# = Loop(one, , v#) <body = b
        (int64 i#, bool g#, float[] z#) => (bool g#, float[] r@) {
          s# = Slice(z#, zeros, ones)  v@ = Cast<to=1>(s#)  BODY }>""")),
    "nested branches": Family(7, _nested("""r# = If(c) <else_branch = b () => (float[] e#) {
        e# = Sin(v#) }, then_branch = b () => (float[] r@) { v@ = Cast<to=1>(v#)  BODY }>""")),
    "nested twins": Family(7, _nested("""p# = If(c) <else_branch = b () => (float[] e#) {
        e# = Sin(v#) }, then_branch = b () => (float[] f#) { f# = Cos(v#) }>
        r# = If(c) <else_branch = b () => (float[] h#) { h# = Sin(p#) },
        then_branch = b () => (float[] r@) { q# = SplitToSequence(p#)
          v@ = ConcatFromSequence<axis=0>(q#)  BODY }>""")),
    "nested calls": Family(5, _fan_of_calls),
    # Long sequences.
    "a sequence read at its end": Family(300, f"""{_SEQUENCE} {{ q0 = SequenceConstruct(x)
        [[e# = SequenceAt(q#, last)  s# = Cos(e#)  q@ = SequenceInsert(q#, s#)]]  {_JOINED} }}"""),
    "a sequence read by its length": Family(200, f"""{_SEQUENCE} {{ q0 = SequenceConstruct(x)
        [[n# = SequenceLength(q#)  i# = Sub(n#, one)  e# = SequenceAt(q#, i#)  s# = Cos(e#)
          q@ = SequenceInsert(q#, s#, n#)]]  {_JOINED} }}"""),
    "a sequence read at run time": Family(300, f"""{_SEQUENCE} {{ q0 = SequenceConstruct(x)
        [[e# = SequenceAt(q#, k)  s# = Cos(e#)  q@ = SequenceInsert(q#, s#)]]  {_JOINED} }}"""),
    "a queue": Family(300, f"""{_SEQUENCE} {{ x0 = Sin(x)  [[x@ = Cos(x#)]]
        q0 = SequenceConstruct([[x@,]])
        [[e# = SequenceAt(q#, zero)  r# = SequenceErase(q#, zero)  s# = Sin(e#)
          q@ = SequenceInsert(r#, s#)]]  {_JOINED} }}"""),
}  # fmt: skip
