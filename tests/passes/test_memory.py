import numpy as np
import pytest
import tensorflow as tf

from benchmarks import grappler
from graphwright.formats.graph_def import read
from graphwright.ops import OpTable
from graphwright.passes.memory.control_edges import ControlEdges
from graphwright.protos.rewriter_config_pb2 import RewriterConfig
from tests.support import plain
from tests.support.graphs import feed, noise, switch_merge, upstream, v1
from tests.support.networks import Images, assert_near, built
from tests.support.structure import mark, not_inlined

ROWS, WIDTH = 512, 16
LAYER = 4 * ROWS * WIDTH


def level(name, **others):
    return {"memory_optimization": name, **others}


def activations(name="x"):
    return feed(name, noise(ord(name[0]), ROWS, WIDTH))


def layers(x, weights, activation=tf.tanh):
    for w in weights:
        x = activation(tf.matmul(x, w))
    return x


def gradients(depth=24, activation=tf.tanh, weight=tf.constant, **options):
    weights = [weight(noise(seed, WIDTH, WIDTH) / 2) for seed in range(depth)]
    return tf.gradients(
        tf.reduce_sum(layers(activations(), weights, activation)), weights, **options
    )


def same(network, config=None, **options):
    result = network.optimized(config, **options)
    assert_near(network.run(result), network.run(), 1e-5)
    return result


def copies(result, op):
    return [name for name, node in result.nodes.items() if "Recomputed/" in name and node.op == op]


def measured_peak(network, graph_def):
    """From TensorFlow's own record of allocations, with Grappler on."""
    config = v1.ConfigProto(inter_op_parallelism_threads=2)
    with tf.Graph().as_default() as graph, v1.Session(graph=graph, config=config) as running:
        tf.import_graph_def(graph_def, name="")
        options, metadata = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE), v1.RunMetadata()
        running.run(network.fetches, network.feeds, options, metadata)
    nodes = [node for device in metadata.step_stats.dev_stats for node in device.node_stats]
    records = [r for node in nodes for memory in node.memory for r in memory.allocation_records]
    changes = sorted((record.alloc_micros, record.alloc_bytes) for record in records)
    return int(np.cumsum([size for _, size in changes]).max())


@pytest.mark.parametrize("config", [{}, level("HEURISTICS"), level("RECOMPUTATION_HEURISTICS")])
@pytest.mark.parametrize("slots", [20, 14, 11])
@pytest.mark.fires("recompute", "schedule")
def test_a_limit_is_met_by_recomputing_little_more_than_does_not_fit(config, slots):
    network = built(gradients)
    result = same(network, config, memory_limit=int((slots + 0.9) * LAYER))
    assert not result.report.warnings
    assert result.report.cost_after.peak_bytes <= (slots + 0.9) * LAYER
    too_many = result.report.cost_before.peak_bytes // LAYER - slots
    assert too_many <= len(copies(result, "MatMul")) <= too_many + 2


def test_tensorflow_holds_less_and_keeps_the_copies():
    network = built(gradients)
    result = network.optimized(memory_limit=12 * LAYER)
    assert measured_peak(network, network.graph_def) > 23 * LAYER
    assert measured_peak(network, result.graph_def) < 14 * LAYER
    with grappler.machine() as machine:
        data = grappler.prepare(result.graph_def.SerializeToString(), network.fetches)(machine)
    again = network.optimized(source=result.graph_def).graph_def
    for graph in (v1.GraphDef.FromString(data), again):
        assert {node.name for node in graph.node} >= set(copies(result, "Tanh"))


@pytest.mark.declines("swap", "schedule")
def test_a_limit_that_is_met_already_changes_nothing():
    network = built(gradients)
    assert (
        network.optimized(level("HEURISTICS"), memory_limit="1GB").graph_def
        == network.optimized().graph_def
    )


def test_an_impossible_limit_is_approached_and_the_report_says_how_near():
    result = same(built(gradients), memory_limit=2 * LAYER)
    assert result.report.cost_after.peak_bytes < 9 * LAYER
    assert "was not met: the estimated peak is" in result.report.warnings[0]


def test_an_unknown_batch_size_is_pointed_out():
    def build():
        return tf.tanh(feed("x", noise(0, 4, 4), shape=(None, 4))) * 2

    assert "state them with --shape" in same(built(build), memory_limit="1MB").report.warnings[0]


def test_random_numbers_are_drawn_once():
    def dropped(x):
        return tf.tanh(x) * tf.cast(tf.random.uniform(x.shape, seed=1) > 0.1, tf.float32)

    result = same(built(gradients, 12, dropped), memory_limit=24 * LAYER)
    assert (result.ops["RandomUniform"], bool(copies(result, "Tanh"))) == (12, True)


@pytest.mark.parametrize("resource", [True, False])
def test_a_copy_sees_the_weights_from_before_the_update(resource):
    def step():
        weights = [
            v1.Variable(noise(s, WIDTH, WIDTH) / 2, use_resource=resource) for s in range(16)
        ]
        loss = tf.reduce_mean(layers(activations(), weights) ** 2)
        with tf.control_dependencies([v1.train.GradientDescentOptimizer(0.5).minimize(loss)]):
            return tf.identity(loss)

    result = same(built(step), memory_limit=12 * LAYER)
    assert copies(result, "MatMul") and not result.report.warnings
    assert bool(result.ops["DeepCopy"]) != resource


def test_a_fetch_needs_no_more_feeds_or_effects_than_it_did():
    def build():
        weights = [tf.constant(noise(seed, WIDTH, WIDTH) / 2) for seed in range(16)]
        y = layers(activations(), weights)
        counter = v1.Variable(0.0)
        scale = counter.assign_add(1.0, name="count")
        return y, tf.gradients(tf.reduce_sum(y * activations("labels")) * scale, weights)

    network = built(build)
    result = same(network, memory_limit=12 * LAYER)
    assert copies(result, "MatMul")
    assert not {"labels", "count"} & upstream(result.graph_def.node, "out0")


def test_a_control_edge_that_one_node_may_take_is_not_handed_on_to_another():
    text = (
        plain.placeholder("x")
        + plain.const("c", 1)
        + plain.node("first", "Sin", "x")
        + plain.node("second", "Cos", "c")
    )
    text += plain.node("both", "Mul", "first", "second") + plain.node("apart", "Tanh", "c")
    graph = read(memoryview(plain.parse(text).SerializeToString()), OpTable()).main
    first, second, apart = order = [graph.nodes[name] for name in ("first", "second", "apart")]
    ControlEdges(graph, {}).enforce(order, heavy=order, delayed=order)
    assert (list(second.controls), list(apart.controls)) == ([first], [])


def test_a_function_gets_the_memory_that_its_caller_leaves():
    def build():
        def step(x):
            weights = [tf.constant(noise(seed, WIDTH, WIDTH) / 2) for seed in range(20)]
            with tf.GradientTape() as tape:
                tape.watch(weights)
                loss = tf.reduce_sum(layers(x, weights))
            return tape.gradient(loss, weights)

        return not_inlined(step)(activations() * activations("y"))

    result = same(built(build), memory_limit=14 * LAYER)
    assert result.rules["recompute"] and not result.report.warnings


def test_the_body_of_a_switch_merge_loop_is_planned_too():
    def build():
        def body(i, x):
            skips = [x]
            for seed in range(12):
                skips.append(tf.tanh(skips[-1] @ (noise(seed, WIDTH, WIDTH) / 2)))
            for skip in reversed(skips):
                x = tf.sin(x + skip)
            return i + 1, x

        with switch_merge():
            return v1.while_loop(lambda i, _: i < 3, body, (0, activations()))[1]

    result = same(built(build), memory_limit=10 * LAYER)
    assert result.rules["recompute"]


def _normalized_network():
    m = Images(False, weight=v1.Variable)
    x = m.input(size=16)
    for _ in range(6):
        x = tf.nn.relu(m.norm(m.conv(x), training=True))
    return tf.gradients(tf.reduce_sum(x * x), v1.trainable_variables()[::5])


@pytest.mark.parametrize("name", RewriterConfig.MemOptType.keys())
def test_without_a_limit_only_cheap_ops_are_recomputed(name):
    result = same(built(_normalized_network), level(name))
    assert bool(copies(result, "Relu")) == (name in ("HEURISTICS", "RECOMPUTATION_HEURISTICS"))
    assert not copies(result, "Conv2D")


def _hinted(scope="gradients"):
    def activation(x):
        y = tf.tanh(x)
        mark(x.op, _recompute_hint=False)
        mark(y.op, _recompute_hint=False)
        return tf.sin(y)

    return gradients(4, activation, name=scope)


@pytest.mark.parametrize("name", RewriterConfig.MemOptType.keys())
def test_hints_count_at_the_levels_that_recompute(name):
    result = same(built(_hinted), level(name))
    recomputes = name in ("MANUAL", "HEURISTICS", "RECOMPUTATION_HEURISTICS")
    assert bool(copies(result, "MatMul")) == recomputes


def test_the_scope_names_the_readers_of_copies():
    network = built(_hinted, "backward")
    assert (
        "no node in the scope gradients/ reads it"
        in same(network, level("MANUAL")).report.notes[-1]
    )
    scoped = level("MANUAL", memory_optimizer_target_node_name_scope="backward/")
    assert copies(same(network, scoped), "Tanh")


@pytest.mark.declines("recompute")
def test_a_hint_on_a_random_op_is_refused():
    def activation(x):
        drawn = tf.raw_ops.RandomUniform(shape=x.shape, dtype=tf.float32, seed=1, name="drawn")
        mark(drawn.op, _recompute_hint=True)
        return x * drawn

    result = same(built(gradients, 2, activation), level("MANUAL"))
    assert result.ops["RandomUniform"] == 2
    assert any("drawn" in note and "only once" in note for note in result.report.notes)


@pytest.mark.parametrize(
    "name", ["SCHEDULING_HEURISTICS", "HEURISTICS", "RECOMPUTATION_HEURISTICS"]
)
def test_a_wide_sum_takes_its_terms_one_at_a_time(name):
    def build():
        x = activations()
        return tf.add_n([tf.tanh(x @ noise(seed, WIDTH, WIDTH)) for seed in range(12)])

    network = built(build)
    result = same(network, level(name))
    if name == "RECOMPUTATION_HEURISTICS":
        assert result.ops["AddN"] == 1
    else:
        assert result.report.cost_after.peak_bytes <= 4 * LAYER
        assert measured_peak(network, result.graph_def) <= 4 * LAYER
        assert network.optimized(level(name), exact=True).ops["AddN"] == 1


def _swapped_back(network, result):
    back = network.optimized(source=result.graph_def, target="cpu")
    assert back.rules["remove_swap"] == sum(n for op, n in result.ops.items() if "_Copy" in op)
    assert_near(network.run(back), network.run(), 1e-5)


@pytest.mark.parametrize("name", ["SWAPPING_HEURISTICS", "DEFAULT_MEM_OPT"])
def test_a_gpu_that_is_too_small_swaps(name):
    network = built(gradients, 8)
    hardware = {"kind": "gpu", "memory_bytes": 10 * LAYER}
    result = network.optimized(level(name), target="gpu", hardware=hardware)
    assert result.ops["_CopyFromGpuToHost"] == result.ops["_CopyFromHostToGpu"] > 0
    assert result.report.cost_after.peak_bytes <= 8 * LAYER
    swaps_in = [node for node in result.nodes.values() if node.op == "_CopyFromHostToGpu"]
    assert all(node.input[-1].startswith("^") for node in swaps_in)
    _swapped_back(network, result)
    assert not network.optimized(level(name), target="gpu").rules["swap"]


def _marked_for_swapping(position):
    first = tf.tanh(activations())
    last = tf.add(
        layers(first, [noise(seed, WIDTH, WIDTH) for seed in range(3)]), first, name="sum"
    )
    last.op._set_attr("_swap_to_host", position)
    return last


@pytest.mark.parametrize("position", [v1.AttrValue(i=1), v1.AttrValue(list={"i": [1]})])
@pytest.mark.fires("swap")
@pytest.mark.fires("remove_swap", settles=False)  # The swap's control edge is left, now implied.
@pytest.mark.declines("remove_swap")
def test_a_hinted_operand_is_swapped(position):
    network = built(_marked_for_swapping, position)
    result = network.optimized(level("MANUAL"), target="gpu")
    assert result.expression(result.nodes["sum"].input[1]).startswith(
        "_CopyFromHostToGpu(_CopyFromGpuToHost(Tanh(x)), ^"
    )
    assert "_swap_to_host" not in result.nodes["sum"].attr
    _swapped_back(network, result)


@pytest.mark.parametrize(
    ("position", "target", "why"), [(1, "cpu", "placed on a GPU"), (2, "gpu", "does not have")]
)
def test_a_hint_that_cannot_be_followed_is_named(position, target, why):
    result = same(built(_marked_for_swapping, v1.AttrValue(i=position)), target=target)
    assert why in result.report.passes[-1].skipped["sum"]
