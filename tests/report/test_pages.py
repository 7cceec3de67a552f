"""A page shows its report, escapes every name and stays small."""

import json
import re
from html.parser import HTMLParser

import onnx
import pytest

import onnxopt
from models.demo import build
from onnxopt.optimizer.schedule import describe
from onnxopt.report.pages import markup
from onnxopt.report.pages.chart import highest_steps
from onnxopt.report.pages.optimization import optimization_page
from onnxopt.report.pages.plan import plan_page
from onnxopt.report.plan import describe_plan
from tests.support import model, rand

ODD = "</title></svg><script>&amp;\"' x=\x00\x1b\u202e\udcff"
SHOWN = "</title></svg><script>&amp;\"' x=" + r"\x00\x1b\u202e\udcff"


class Page(HTMLParser):
    """What a browser would make of it. Fails unless it is well nested and stands alone."""

    def __init__(self, source):
        super().__init__()
        self.open, self.elements, self.rows, self.text = [], [], [], ""
        self.feed(source.encode().decode())
        assert not self.open and not re.search(r"url\(|@import|[\x00-\x09\x0b-\x1f]", source)
        for name, attributes in self.elements:
            assert name != "script" and not {"src", "href"} & set(attributes)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))
        self.open += [name] * (name != "meta")
        if name == "tr":
            self.rows.append([])
        elif name == "td":
            self.rows[-1].append("")

    def handle_endtag(self, name):
        assert self.open.pop() == name

    def handle_data(self, text):
        self.text += text
        if "td" in self.open:
            self.rows[-1][-1] += text

    def find(self, name, kind=None):
        return [a for n, a in self.elements if n == name and kind in (None, a.get("class"))]


@pytest.fixture(scope="module")
def report():
    return json.loads(json.dumps(onnxopt.optimize(build()).report))


def plan_of(sizes, name="node", tensors=1):
    step = {"node": name, "op": name, "segment": 0, "releases": [name], "weight_bytes": 0}
    alive = [{"name": name, "kind": "result", "type": name, "bytes": 0}] * tensors
    return {
        "steps": [{**step, "bytes": size} for size in sizes],
        "peak": {"bytes": max(sizes), "step": sizes.index(max(sizes)), "tensors": alive},
        "least_budget": 30 << 20,
        "notes": [name],
        "path": name.replace("/", ""),
        "inputs": [{"name": name, "type": name}],
    }


def test_the_optimization_page_has_every_op_and_pass(report):
    page, summaries = Page(optimization_page(report)), {e.name: e.summary for e in describe()}
    rows = {row[0]: row[1:] for row in page.rows if row}
    for op, number in report["input"]["ops"].items():
        assert rows[op][:2] == [str(number), str(report["output"]["ops"].get(op, 0))]
    for p in report["passes"]:
        assert rows[p["name"]] == [str(p["changes"]), f"{p['seconds']:.3f}", summaries[p["name"]]]
    assert "original and result agree" in page.text


def test_the_page_leads_with_the_gains(report):
    old, new = ({"median": x, "low": 0.975 * x, "high": x} for x in (0.25, 0.125))
    latency = {
        "before": old,
        "after": new,
        "runtime": "onnxruntime",
        "runs": 3,
        "least": 0.02,
        "change": "down",
    }
    workload = {"shapes": {ODD: [2, 3]}, "source": "feed", "not_timed": None}
    text = Page(optimization_page({**report, "latency": latency, "workload": workload})).text
    assert "Latency125 ms ±3%from 250 ms ±3%down 50%" in text
    assert f"For --feed {SHOWN}[2,3]." in text


def test_the_check_is_told_in_full_and_as_text(report):
    fault = {"rule": "fold_constants", "tensor": ODD, "node": None, "detail": ODD}
    found = {"detail": ODD, "faults": [fault], "unrun_branches": [ODD], "error": 0.00125}
    odd = {
        **report,
        "input": {**report["input"], "path": ODD, "ops": {ODD: 7}},
        "verification": {**report["verification"], **found},
        "notes": [f"a {ODD}"],
        "warnings": [f"b {ODD}"],
    }
    page = Page(optimization_page(odd))
    for row in (["fold_constants", SHOWN, "", SHOWN], [SHOWN], [SHOWN, "7", "0", "-7", ""]):
        assert row in page.rows
    for text in (f"Note: a {SHOWN}", f"Warning: b {SHOWN}", f"agree {SHOWN}", "is 0.00125"):
        assert text in page.text


def test_names_in_a_plan_are_text_also_in_the_chart():
    page = Page(plan_page(plan_of([1, 2], ODD)))
    assert ["1", "0", "2 B", SHOWN, SHOWN, SHOWN] in page.rows
    assert f"Step 1: 2 B, {SHOWN} {SHOWN}" in page.text


def test_attributes_are_escaped():
    assert Page(markup.tag("p", title=ODD)).find("p") == [{"title": SHOWN}]


def test_a_real_plan_splits_weights_from_results(tmp_path):
    graph = "(float[N,256] x) => (y) { m = MatMul(x, w)  y = Relu(m) }"
    onnx.save(model(graph, w=rand(256, 256)), tmp_path / "m.onnx")
    data = describe_plan(tmp_path / "m.onnx", (), {}, {"N": 128})
    assert [step["weight_bytes"] for step in data["steps"]] == [256 << 10, 0]
    page = Page(plan_page(data))
    assert ["w", "weight", "float[256, 256]", "256.0 KiB", ""] in page.rows
    assert page.find("path", "weights")[0]["d"] == "M0 1000V500h1V1000h1V1000z"
    assert page.find("circle") == [{"cx": "25.00%", "cy": "0.00%", "r": "4", "class": "peak"}]
    budget = f"{data['least_budget'] >> 20}MiB"
    for text in ("Plan for m.onnx", "x: float[128, 256]", "Peak: 512.0 KiB at step 0", budget):
        assert text in page.text


def test_plans_with_nothing_to_draw():
    page = Page(plan_page(describe_plan(model("(float[2] x) => (float[2] x) {}"), (), {}, {})))
    assert "nothing runs" in page.text and not page.find("svg")
    assert "Peak: 0 B at step 0" in Page(plan_page(plan_of([0, 0]))).text


@pytest.mark.parametrize("length", [1, 9, 10, 11, 37])
def test_downsampling_keeps_a_spike_wherever_it_is(length):
    for spike in range(length):
        kept = highest_steps([int(index == spike) for index in range(length)], 10)
        assert spike in kept and len(set(kept)) == min(length, 10)


@pytest.mark.slow
def test_a_large_plan_stays_light_and_keeps_its_peaks():
    sizes = [1] * 50_000
    sizes[31_337], sizes[777] = 4096, 2048
    source = plan_page(plan_of(sizes, "/model/layers.0/self_attn/MatMul_output_0", tensors=5000))
    page = Page(source)
    assert len(source) < 1_200_000
    assert re.findall(r"V(\d+)h", page.find("path", "total")[0]["d"].replace("V1000h", "")) == ["500", "0"]  # fmt: skip
    assert {"0", "31337", "49999"} <= {row[0] for row in page.rows if row}
    listed = re.findall(r"(?:Steps|Left out: steps) (\d+) to (\d+)", page.text)
    assert [i for a, b in listed for i in range(int(a), int(b) + 1)] == [*range(50_000)]
    assert "Left out: 4,500 more" in page.text


def test_a_huge_name_keeps_both_ends():
    source = plan_page(plan_of([1], f"start{'x' * 100_000}end") | {"path": None})
    assert len(source) < 15_000 and re.search("startx+…x+end", source)
