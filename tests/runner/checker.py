"""Judges the JSON of a plan against the model's proto. It shares no code with the planner."""


def reads(node):
    names = {name for name in node.input if name}
    for attribute in node.attribute:
        if attribute.HasField("g"):
            body = attribute.g
            own = {v.name for v in (*body.input, *body.initializer)} | {
                o for n in body.node for o in n.output
            }
            used = {name for inner in body.node for name in reads(inner)} | {
                o.name for o in body.output
            }
            names |= used - own
    return names


def check_plan(model, plan, fetched=None):
    """Raises AssertionError unless exactly the needed nodes run, and each result goes at its last use."""
    graph = model.graph
    fetched = set(fetched or (output.name for output in graph.output))
    stored = {t.name for t in graph.initializer} | {
        n.output[0] for n in graph.node if n.op_type == "Constant"
    }
    makers = {
        name: node for node in graph.node for name in node.output if name and name not in stored
    }
    needed, pending = {}, list(fetched)
    while pending:
        node = makers.get(pending.pop())
        if node is not None and id(node) not in needed:
            needed[id(node)] = node
            pending += reads(node)
    nodes = [makers[step["outputs"][0]] for step in plan["steps"]]
    assert sorted(map(id, nodes)) == sorted(needed), "other nodes run than those that are needed"

    fed = {value.name for value in graph.input} - stored
    alive, mapped, segment = set(), set(), None
    large = {t.name for t in graph.initializer if len(t.raw_data) >= 1024}
    for index, (step, node) in enumerate(zip(plan["steps"], nodes, strict=True)):
        assert step["segment"] == segment or not mapped, f"{mapped} outlast their segment"
        segment = step["segment"]
        assert set(step["loads"]) <= reads(node) - mapped, "a weight is mapped before it is needed"
        mapped |= set(step["loads"])
        assert reads(node) <= alive | mapped | fed | (stored - large), (
            f"step {index} reads what is gone"
        )
        alive |= {name for name in node.output if name}
        later = {name for other in nodes[index + 1 :] for name in reads(other)}
        assert set(step["releases"]) <= alive | mapped, "a feed is released, or something twice"
        assert set(step["releases"]) & alive == alive - later - fetched, (
            f"step {index} releases the wrong results"
        )
        alive -= set(step["releases"])
        mapped -= set(step["releases"])
    assert not mapped
