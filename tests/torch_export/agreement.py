"""Compare exported models with PyTorch."""

import numpy as np
import onnx

import onnxopt
from tests.support import session

CPU = ["CPUExecutionProvider"]


def engines(path):
    return session(path), onnxopt.session(path, providers=CPU), onnxopt.Runner(path)


def assert_agree(paths, cases):
    for engine in (engine for path in paths for engine in engines(path)):
        for feed, expected in cases:
            for got, want in zip(engine.run(None, feed), expected, strict=True):
                tolerance = 1e-2 if want.itemsize == 2 else 1e-4
                np.testing.assert_allclose(got, want, tolerance, tolerance / 10, strict=True)


def optimize(path, **options):
    """With the check on, which must find its own inputs."""
    target = path.with_suffix(f".{len(options)}.onnx")
    report = onnxopt.optimize(path, target, require_verified=True, **options).report
    assert report["verification"]["detail"].startswith("on 4 generated inputs")
    assert report["warnings"] == []
    onnx.checker.check_model(target, full_check=True)
    return target, report["output"]["ops"]


def as_arrays(module, feed):
    import torch

    with torch.no_grad():
        results = module(*map(torch.from_numpy, feed.values()))
    return [x.numpy() for x in (results if isinstance(results, tuple | list) else [results])]


def export(module, feed, path):
    """The first axis of each input is dynamic, and so is any other that has 7 entries."""
    import torch

    free = torch.export.Dim.DYNAMIC
    shapes = [
        {axis: free for axis, size in enumerate(x.shape) if axis == 0 or size == 7}
        for x in feed.values()
    ]
    example = tuple(map(torch.from_numpy, feed.values()))
    onnxopt.torch_export.export(
        module.eval(), example, path, dynamic_shapes=shapes, input_names=list(feed), verbose=False
    )
    onnx.checker.check_model(path, full_check=True)
    return path


def assert_exports(module, feeds, folder):
    """Export with the first feed and optimize. Both files must agree with PyTorch on all feeds."""
    path = export(module, feeds[0], folder / "model.onnx")
    cases = [(feed, as_arrays(module, feed)) for feed in feeds]
    assert_agree([path], cases)
    result, left = optimize(path)
    assert_agree([result], cases)
    return path, result, left


def list_lengths(keys):
    """The example has a batch of 4. Then come a batch of 1, a large one, and only empty lists."""
    random = np.random.default_rng(0)
    found = [random.integers(low, 7, keys * batch) for low, batch in ((1, 4), (1, 1), (0, 37))]
    found += [np.zeros(keys * batch) for batch in (1, 3)]
    found.append(np.arange(keys) % 2)
    return [lengths.astype(np.int32) for lengths in found]
