"""The HTML report, in a browser."""

import itertools

import pytest
import tensorflow as tf

import graphwright
from examples import small_mobilenet
from graphwright.protos.graph_pb2 import GraphDef
from tests.support import browser as browsers
from tests.support.frozen import export, weights
from tests.support.graphs import noise, v1
from tests.support.server import serving
from tests.support.shell import graphwright as command


@pytest.fixture(scope="module")
def browser():
    with browsers.chromium() as running:
        yield running


@pytest.fixture
def report(browser, tmp_path):
    def opened(model, config=None, **options):
        graphwright.optimize(model, config, report=tmp_path / "report.html", **options)
        return browsers.opened(browser, tmp_path / "report.html")

    return opened


def layers():
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 4], "x")
        with tf.name_scope("body"):
            for name in "plain", "shared":
                with tf.name_scope(name):
                    product = tf.matmul(x, noise(1, 4, 4), name="product")
                    x = tf.nn.relu(tf.multiply(product, noise(2, 4), "scaled"), "relu")
        gap = tf.subtract(x, product, "gap")
        tf.add(tf.square(gap, "square"), tf.random.uniform([4], name="noise") * gap, "y")
    return graph.as_graph_def()


def answer(page, query):
    page.fill("#search", query)
    return " ".join(page.inner_text("#details").split())


def labels(page, side):
    return page.locator(f"#{side} .box:not(.outside) text:not(.quiet)").all_text_contents()


def test_the_figures_are_the_reports(browser, tmp_path):
    result = graphwright.optimize(layers(), report=tmp_path / "report.html").report
    with browsers.opened(browser, tmp_path / "report.html") as page:
        nodes = page.locator("#headline div").first.inner_text().split()
        assert nodes[:4] == ["nodes", str(result.nodes_after), "from", f"{result.nodes_before},"]
        row = page.locator("#ops span:has(button:text-is('Mul')) + svg")
        before, after = (bar.bounding_box()["width"] for bar in row.locator("rect").all())
        assert after / before == pytest.approx(2 / 3, rel=0.02)
        assert page.locator("#costs svg").count() == 5
        steps = page.locator("#timeline > span:nth-child(4n + 1)").all_text_contents()
        assert steps == [entry.name for entry in result.passes]
        page.click("#timeline button:has-text('fold_scale_and_shift')")
        assert "body/plain/scaled" in page.inner_text("#results")
        assert "body/shared/scaled" not in page.inner_text("#results")


def test_scopes_unfold_and_fold_on_both_sides(report):
    with report(layers()) as page:
        assert "body" in labels(page, "before") and "relu" not in labels(page, "before")
        for scope in "body", "plain":
            page.click(f"#before .box.scope:not(.outside):has(text:text-is('{scope}'))")
        assert labels(page, "before") == ["product", "scaled", "relu"]
        assert labels(page, "after") == ["scaled", "relu"]
        assert page.locator("#before rect.removed, #before rect.changed").count() >= 2
        assert page.locator("#before .edge").count() == 4
        boxes = [box.bounding_box() for box in page.locator("#before .box").all()]
        for a, b in itertools.combinations(sorted(boxes, key=lambda box: box["y"]), 2):
            assert a["y"] + a["height"] < b["y"]
        page.click("#after .path button:text-is('top')")
        assert "body" in labels(page, "before") and "body" in labels(page, "after")


def test_search_says_what_happened_and_why_not(report):
    with report(layers(), fetches=["y"]) as page:
        assert "Removed by fold_scale_and_shift in arithmetic, at body/plain/scaled" in answer(
            page, "plain/product:0"
        )
        page.click("#details li button:text-is('body/plain/scaled') >> nth=0")
        assert "Became MatMul by fold_scale_and_shift" in page.inner_text("#details")
        assert (
            page.locator("#before .chosen").count() == page.locator("#after .chosen").count() == 1
        )
        assert "The layer before it has another reader" in answer(page, "shared/scaled")
        assert "square_of_difference looks for Square(once(Sub(x, y))), but a node" in answer(
            page, "square"
        )
        assert "draws random numbers" in answer(page, "op:RandomUniform")
        assert "It is an output" in answer(page, "y")
        assert answer(page, "nothing (like [this") == "" and page.inner_text("#count") == "0 nodes"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"exact": True}, "which --exact forbids"),
        ({"disabled_rules": ["pad_into_convolution"]}, "it is disabled"),
    ],
)
def test_search_names_the_option_that_held_a_rule_back(options, reason, report):
    with tf.Graph().as_default() as graph:
        x = tf.pad(v1.placeholder(tf.float32, [1, 4, 4, 2]), [[0, 0], [1, 1], [1, 1], [0, 0]])
        tf.nn.relu(tf.nn.conv2d(x, noise(0, 3, 3, 2, 2), 1, "VALID", name="conv"))
    with report(graph.as_graph_def(), trust_shapes=True, **options) as page:
        text = answer(page, "conv")
        assert "The rule pad_into_convolution looks for" in text and reason in text


def test_a_node_is_followed_out_of_its_function(report, tmp_path):
    w, count = weights(1, 4, 4, name="w"), weights(2, 4, name="count")
    model = export(
        tmp_path / "model", lambda x: tf.tanh(x @ w, "squash") + count.assign_add(x[0]), w, count
    )
    with report(model, freeze=True, renames={"x": "rows"}) as page:
        assert "Became Const by freeze_variable in freeze" in answer(page, "w")
        assert "it stays a variable, as AssignAddVariableOp writes it" in answer(page, "count")
        assert "Renamed to rows" in answer(page, "serving_default_x")
        assert "Its function has gone" in answer(page, "squash")
        assert "inlined" in page.inner_text("#after")
        page.click("#details button:text-matches('Call/squash$')")
        assert "Made, as Tanh by inline_call" in page.inner_text("#details")


@graphwright.register_pass("drop_the_gap")
class DropTheGap(graphwright.CustomPass):
    def optimize(self, graph, context):
        for node in list(graph.node):
            node.input[:] = ["x" if name == "gap" else name for name in node.input]
            if node.name == "gap":
                graph.node.remove(node)


def test_a_custom_pass_is_followed(report):
    with report(layers(), {"optimizers": ["drop_the_gap"]}, fetches=["y"]) as page:
        assert "Removed by rewrite_graph in drop_the_gap" in answer(page, "gap")
        assert "Rewritten by rewrite_graph in drop_the_gap" in answer(page, "square")


HOSTILE = [
    "</script><script>alert(1)</script>",
    "<img src=x onerror=alert(1)>/a",
    "<!--",
    "__proto__",
    '"];}{0}\\',
    "é\u2028&amp;",
]


def test_boxes_follow_their_producers_and_do_not_overlap(report):
    with report(layers()) as page:
        page.fill("#search", "shared/scaled")
        boxes = [box.bounding_box() for box in page.locator("#before .box").all()]
        tops = dict(zip(labels(page, "before"), (box["y"] for box in boxes), strict=False))
        assert tops["product"] < tops["scaled"] < tops["relu"]
        for a, b in itertools.permutations(boxes, 2):
            assert not (a["y"] == b["y"] and a["x"] <= b["x"] < a["x"] + a["width"])


def test_without_webassembly_only_the_drawing_is_missing(browser, tmp_path):
    graphwright.optimize(layers(), report=tmp_path / "report.html")
    with browser.new_page() as page:
        page.add_init_script("delete globalThis.WebAssembly")
        page.goto((tmp_path / "report.html").as_uri())
        page.wait_for_selector("#before :text('This browser cannot draw the graph')")
        assert "MatMul" in answer(page, "plain/scaled")


def test_names_are_text(browser, tmp_path):
    graph, source = GraphDef(), tmp_path / "<b>{data}.pb"
    graph.node.add(name="x", op="Placeholder").attr["dtype"].type = 1
    for name in HOSTILE:
        node = graph.node.add(name=name, op=f"Op{name}", device=name, input=[graph.node[-1].name])
        node.attr[name].s = name.encode()
    source.write_bytes(graph.SerializeToString())
    assert (
        command(
            "optimize", source, "-o", tmp_path / "out.pb", "--report", tmp_path / "r.html"
        ).status
        == 0
    )
    with browsers.opened(browser, tmp_path / "r.html") as page:
        assert page.inner_text("h1") == source.name
        for name in HOSTILE:
            page.fill("#search", name)
            assert page.locator("#details b").text_content() == name
        assert page.locator("script").count() == 3 and page.locator("img").count() == 0


def test_a_servers_result_has_a_page_without_history(browser, tmp_path):
    with serving(tmp_path) as server, graphwright.Client(server.address) as client:
        client.optimize(layers(), report=tmp_path / "report.html")
    with browsers.opened(browser, tmp_path / "report.html") as page:
        text = answer(page, "plain/scaled")
        assert "Difference: Mul -> MatMul" in text and "A server does not say" in text
        assert page.locator("#timeline rect.after").count() > 0


@pytest.mark.parametrize("is_flat", [False, True])
def test_40_000_nodes_are_drawn_a_few_at_a_time(is_flat, report):
    graph = small_mobilenet.build([(8, 1)] * 1000)
    for node in graph.node if is_flat else ():
        node.name, node.input[:] = (
            node.name.replace("/", "_"),
            [x.replace("/", "_") for x in node.input],
        )
    assert len(graph.node) >= 40_000
    deep = next(node.name for node in graph.node[30_000:] if node.op == "Rsqrt")
    with report(graph, {"optimizers": ["constfold"]}) as page:
        assert "by evaluate" in answer(page, deep) and page.locator("#before .chosen").count() == 1
        page.fill("#search", "op:Const")
        assert page.locator("#results li").count() == 100
        assert page.locator("*").count() < 5000
