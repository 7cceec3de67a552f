"""`make bench`: onnxopt beside its peers. docs/benchmarks.md describes the method."""
