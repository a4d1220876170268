"""The HTML report, in a browser."""

import itertools
import re

import pytest
import tensorflow as tf

import graphwright
from examples import small_mobilenet
from graphwright.protos.graph_pb2 import GraphDef
from tests.support import browser as browsers
from tests.support.browser import answer, details, labels
from tests.support.frozen import export, train, weights
from tests.support.graphs import noise, v1
from tests.support.server import serving
from tests.support.shell import graphwright as command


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


def test_the_headline_is_the_summarys(browser, tmp_path):
    (source := tmp_path / "in.pb").write_bytes(layers().SerializeToString())
    flags = "-o", tmp_path / "out.pbtxt", "--report", tmp_path / "report.html"
    lines = command("optimize", source, *flags).out.splitlines()
    rows = [re.split(r"\s{2,}", line) for line in lines]
    with browsers.opened(browser, tmp_path / "report.html") as page:
        tiles = [tile.splitlines() for tile in page.locator(".tiles div").all_inner_texts()]
        assert len(tiles) == 5 and page.inner_text("#subtitle") == lines[0]
        for label, after, remark in tiles:
            (row,) = (row for row in rows if row[0] == label)
            assert row[2] == after and (row[1] in remark or row[1] == after)
        assert lines[5] in page.inner_text("#conditions")
        row = page.locator("#ops span:has(button:text-is('Mul')) + svg")
        before, after = (bar.bounding_box()["width"] for bar in row.locator("rect").all())
        assert after / before == pytest.approx(2 / 3, rel=0.02)
        page.click("#timeline button:has-text('fold_scale_and_shift')")
        assert "body/plain/scaled" in page.inner_text("#results")
        assert "body/shared/scaled" not in page.inner_text("#results")


def test_search_says_what_happened_and_why_not(report):
    with report(layers(), fetches=["y"]) as page:
        removal = "Removed by fold_scale_and_shift in the arithmetic pass, at body/plain/scaled"
        assert removal in answer(page, "plain/product:0")
        page.click("#details li button:text-is('body/plain/scaled') >> nth=0")
        assert "Became MatMul by fold_scale_and_shift" in details(page)
        assert (
            page.locator("#before .chosen").count() == page.locator("#after .chosen").count() == 1
        )
        assert "the layer before it has another reader" in answer(page, "shared/scaled")
        assert "square_of_difference does not apply: a node that" in answer(page, "square")
        assert "draws random numbers" in answer(page, "op:RandomUniform")
        assert "draws random numbers" in answer(page, "randomuniform")
        assert "It is an output" in answer(page, "y")
        assert "Choose a node" in answer(page, "nothing (like [this")
        assert page.inner_text("#count") == "0 nodes"


def test_a_layer_with_new_weights_is_the_same_layer(report):
    with report(small_mobilenet.build([(8, 1)])) as page:
        assert "pw_0/conv changed What happened Made anew" in answer(page, "pw_0 op:Conv2D")
        assert page.inner_text("#count") == "1 node" and page.locator(".chosen").count() == 2


def test_a_merged_node_links_to_the_one_that_stayed(report):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None], "x")
        tf.add(tf.tanh(x, "first"), tf.tanh(x, "second"), "y")
    with report(graph.as_graph_def()) as page:
        assert "Removed by merge_duplicate" in answer(page, "second")
        page.click("#details li:has-text('in favour of') button >> nth=-1")
        assert details(page).startswith("first kept")


def held_back():
    """Each branch has a rule that some option forbids, or one that only seems to."""
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [1, 4, 4, 2], "x")
        padded = tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]])
        conv = tf.nn.conv2d(padded, noise(0, 3, 3, 2, 2), 1, "VALID", name="conv")
        apart = tf.nn.depthwise_conv2d(x, noise(1, 3, 3, 2, 1), [1] * 4, "SAME", name="apart")
        biased = [tf.nn.bias_add(each, noise(2, 2), name="bias") for each in (conv, apart)]
        tf.concat([*biased, tf.divide(x, tf.sqrt(x), "ratio")], 0, "y")
    return graph.as_graph_def()


FUSION = {"bias": "Add --target cpu.", "apart": "Add --target cpu --onednn."}
AGGRESSIVE = "Add --set arithmetic_optimization=AGGRESSIVE."
DISABLED = "--disable-rule pad_into_convolution"


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("", {**FUSION, "ratio": AGGRESSIVE}),
        ("--exact", {"conv": "Leave out --exact.", "ratio": f"{AGGRESSIVE} Leave out --exact."}),
        (DISABLED, {"conv": f"Leave out {DISABLED}."}),
    ],
)
def test_each_piece_of_advice_makes_its_rule_fire(given, advice, browser, tmp_path):
    (source := tmp_path / "in.pb").write_bytes(held_back().SerializeToString())
    flags = "--trust-shapes", *given.split()
    command("optimize", source, "-o", tmp_path / "a.pb", *flags, "--report", tmp_path / "r.html")
    with browsers.opened(browser, tmp_path / "r.html") as page:
        assert all(words in answer(page, name) for name, words in advice.items())
        assert "AGGRESSIVE" not in answer(page, "bias")
        assert browsers.follow_advice(page, source, flags, tmp_path / "a.pb") >= 3


def test_fusion_says_that_it_would_cost_the_gradient(browser, tmp_path):
    def build():
        product = v1.placeholder(tf.float32, [None, 4]) @ v1.Variable(noise(0, 4, 4))
        tf.nn.bias_add(product, v1.Variable(noise(1, 4)), name="y")

    source, output = train(tmp_path / "model", build), tmp_path / "a.meta"
    flags = "--fetch=y", "--trust-shapes"
    command("optimize", source, "-o", output, *flags, "--report", tmp_path / "r.html")
    with browsers.opened(browser, tmp_path / "r.html", "#search=op:MatMul") as page:
        assert "has no gradient. Add --target cpu --inference-only." in details(page)
        assert browsers.follow_advice(page, source, flags, output) == 1


def test_a_node_is_followed_out_of_its_function(report, tmp_path):
    w, count = weights(1, 4, 4, name="w"), weights(2, 4, name="count")
    model = export(
        tmp_path / "model", lambda x: tf.tanh(x @ w, "squash") + count.assign_add(x[0]), w, count
    )
    with report(model, freeze=True, renames={"x": "rows"}) as page:
        assert "Became Const by freeze_variable in the freeze pass" in answer(page, "w")
        assert "it stays a variable, as AssignAddVariableOp writes it" in answer(page, "count")
        assert "Renamed from serving_default_x to rows" in answer(page, "rows")
        assert "squash kept What happened Copied out of its function" in answer(page, "squash")
        assert page.inner_text("#count") == "1 node"


def test_functions_are_found_and_marked_as_run_or_not(report, tmp_path):
    def looped(name):
        def step(i, x):
            return i + 1, tf.tanh(x, name)

        return lambda x: tf.while_loop(lambda i, x: i < tf.shape(x)[0], step, [0, x])[1]

    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 4], "x")
        tf.identity(looped("served")(x), "y"), looped("idle")(x)
        tf.function(lambda x: tf.sin(x, "lonely")).get_concrete_function(x).add_to_graph()
    with report(graph.as_graph_def(), fetches=["y"]) as page:
        groups = [x.locator("option").all_text_contents() for x in page.locator("optgroup").all()]
        assert [len(group) for group in groups] == [2, 3]
        assert all(group == sorted(group) for group in groups)
        assert all(name.endswith("called by while") for name in groups[0])
        assert "Nothing calls this function, so it was dropped" in answer(page, "lonely")
        assert "No request runs this function" in answer(page, "idle")
        page.fill("#search", "WHILE_BODY")
        assert page.inner_text("#function").startswith("A request runs this function")
        assert page.locator(".box:has(text:text-is('Tanh')) .kept").count() == 2
        assert page.locator("#after .box text").first.bounding_box()["height"] >= 10
        page.click("#function button")
        assert details(page).startswith("while ") and page.input_value("#graphs") == "main graph"


def test_the_first_replica_is_drawn_beside_the_original(report):
    config = {"auto_parallel": {"enable": True, "num_replicas": 2}}
    with report(layers(), config, fetches=["y"]) as page:
        assert "to replica_0/body/plain/relu by lower_to_replicas" in answer(page, "plain/relu")
        assert page.locator(".chosen").count() == 2
        assert "Made, as Relu, by lower_to_replicas" in answer(page, "replica_1/body/plain/relu")


@graphwright.register_pass("drop_the_gap")
class DropTheGap(graphwright.CustomPass):
    def optimize(self, graph, context):
        for node in list(graph.node):
            node.input[:] = ["x" if name == "gap" else name for name in node.input]
            if node.name == "gap":
                graph.node.remove(node)


def test_a_custom_pass_is_followed(report):
    with report(layers(), {"optimizers": ["drop_the_gap"]}, fetches=["y"]) as page:
        assert "Removed by rewrite_graph in the drop_the_gap pass" in answer(page, "gap")
        assert "Rewritten by rewrite_graph in the drop_the_gap pass" in answer(page, "square")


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
        assert tops["body/shared/product"] < tops["body/shared/scaled"] < tops["body/shared/relu"]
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
            page.reload()
            assert page.locator("#details b").text_content() == page.input_value("#search") == name
        assert page.locator("script").count() == 4 and page.locator("img").count() == 0


def test_a_servers_result_has_a_page_without_history(browser, tmp_path):
    with serving(tmp_path) as server, graphwright.Client(server.address) as client:
        client.optimize(layers(), report=tmp_path / "report.html")
    with browsers.opened(browser, tmp_path / "report.html") as page:
        text = answer(page, "plain/scaled")
        assert "It was Mul, and is MatMul" in text and "A server does not say" in text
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
