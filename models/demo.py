"""`make demo`: build a tiny language model as an exporter would, optimize it, and run both."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

_GRAPH = """
<ir_version: 9, opset_import: ["": 18], producer_name: "onnxopt demo">
demo (int64[batch, sequence] ids) => (float[batch, sequence, 1000] logits) {
    embedded = Gather(embedding, ids)
    first_weight = Transpose(linear)
    hidden = MatMul(embedded, first_weight)

    shape = Shape(hidden)
    zero = Constant<value_ints = [0]>()
    one = Constant<value_ints = [1]>()
    batch_size = Gather(shape, zero)
    length = Gather(shape, one)
    heads = Constant<value_ints = [4, 16]>()
    split_shape = Concat<axis = 0>(batch_size, length, heads)
    split = Reshape(hidden, split_shape)

    head_size = Constant<value_float = 16.0>()
    scale = Sqrt(head_size)
    scaled = Div(split, scale)
    weights = Softmax(scaled)
    shape_again = Shape(hidden)
    joined = Reshape(weights, shape_again)

    training = Constant<value = bool {0}>()
    kept = If(training) <
        then_branch = train () => (float[batch, sequence, 64] noisy) { noisy = Dropout(joined) },
        else_branch = infer () => (float[batch, sequence, 64] same) { same = Identity(joined) }>
    unused = Relu(kept)
    logits = MatMul(kept, output_embedding)
}
"""


def build() -> onnx.ModelProto:
    model, random = onnx.parser.parse_model(_GRAPH), np.random.default_rng(0)
    embedding = random.standard_normal((1000, 64), np.float32)
    weights = {
        "embedding": embedding,
        "linear": random.standard_normal((64, 64), np.float32),
        "output_embedding": embedding.T,
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    return model


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    paths = [str(folder / name) for name in ("demo.onnx", "demo.optimized.onnx")]
    onnx.save(build(), paths[0])
    print("$ onnxopt optimize", *paths, end="\n\n", flush=True)
    subprocess.run([sys.executable, "-m", "onnxopt", "optimize", *paths], check=True)
    feed = {"ids": np.array([[5, 17, 421, 998], [1, 2, 3, 4]], np.int64)}
    before, after = (
        onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feed)[0]
        for path in paths
    )
    np.testing.assert_allclose(after, before, rtol=1e-4, atol=1e-4)
    gap = np.abs(after - before).max()
    print(f"\nonnxruntime: logits{list(after.shape)}, at most {gap:.1g} from the original's")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
