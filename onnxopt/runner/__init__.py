"""Run a model a segment at a time, holding each tensor no longer than it is needed.

A call of `Runner.run` passes through these stages:

1. Once for a model, `program` turns its nodes into `tasks`, `order` sorts them, and `partition`
   cuts them into segments.
2. Once for a request, `plan` keeps the tasks that it needs, and notes each tensor's last use.
3. When a segment is first reached, `compiling` makes an onnxruntime session of it, in one of the
   forms in `compiled`.
4. `executor` runs the segments. Under a memory budget, `bounded` or `whole` does so instead:
   `budget` estimates what the run needs, and `ledger` reserves it.

`tracing` runs one node at a time, for tools that look at every tensor.
"""
