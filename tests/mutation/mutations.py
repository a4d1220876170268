"""Edits of one NodeDef. Each returns what it did, or None if it does not apply to the node."""

import math
from collections import defaultdict

from graphwright.formats.attributes import from_proto, to_proto
from graphwright.ir import DType, FunctionRef, ShapeAttr, Tensor, dtypes
from graphwright.ops import signatures

_INTEGERS = (0, 1, 2, 3, 5, -1, -2, -7, 255, 2**31, 2**63 - 1, -(2**63))
_VALUES = {
    int: _INTEGERS,
    float: (0.0, -1.0, 1e38, math.inf, math.nan),
    bool: (False, True),
    str: ("", "?", "\udcff", "NCHW", "NHWC", "NCDHW", "NCHW_VECT_C", "SAME", "VALID", "EXPLICIT"),
    DType: tuple(map(dtypes.from_code, (0, 1, 2, 3, 4, 7, 8, 9, 10, 11, 14, 19, 20, 21, 101, 99))),
    ShapeAttr: tuple(
        map(ShapeAttr, (None, (), (0,), (None,), (3, 5), (2**31, 4), (2**62, 4), (1,) * 7))
    ),
    FunctionRef: (FunctionRef(""), FunctionRef("absent")),
}


class Site:
    """A node of a graph, and what a mutation may draw on."""

    def __init__(self, graph, random):
        self.random = random
        self.functions = [FunctionRef(each.signature.name) for each in graph.library.function]
        by_op = defaultdict(list)  # So that rare ops are hit as often as Const is.
        for function in (None, *graph.library.function):
            for node in function.node_def if function else graph.node:
                by_op[node.op].append((node, function))
        self.node, function = random.choice(random.choice(list(by_op.values())))
        self.neighbours = function.node_def if function else graph.node
        self.place = f"{self.node.name} ({self.node.op})"
        if function:
            self.place += f" in {function.signature.name}"

    @property
    def operand_count(self):
        return sum(not text.startswith("^") for text in self.node.input)

    def some_attribute(self):
        return self.random.choice(sorted(self.node.attr) or [None])

    def some_tensor(self):
        read = [text for node in self.neighbours for text in node.input if text[0] != "^"]
        return self.random.choice(read or [self.node.name])

    def some_value(self, kind):
        return self.random.choice([*_VALUES[kind], *(self.functions * (kind is FunctionRef))])

    def value_of_any_type(self):
        value = self.some_value(self.random.choice(list(_VALUES)))
        return self.random.choice([value, value, (value,), ()])

    def set(self, name, value):
        self.node.attr[name].CopyFrom(to_proto(value))
        return f"{name} = {value!r}"


def drop_attribute(site):
    if name := site.some_attribute():
        del site.node.attr[name]
    return name


def add_attribute(site):
    private = "_class", "_output_shapes", "_XlaCompile", "_gradient_op_type", "_tpu_replicate"
    private += "_swap_to_host", "_recompute_hint", "_kernel", "_noinline"
    name = site.random.choice(["newer", site.random.choice(private)])
    return site.set(name, site.value_of_any_type())


def retype_attribute(site):
    name = site.some_attribute()
    return name and site.set(name, site.value_of_any_type())


def change_attribute(site):
    """Another value of the same type, also for an attribute that was left at its default."""
    signature = signatures.signature(site.node.op)
    attrs = dict(signature.defaults if signature else {})
    attrs |= {name: from_proto(value) for name, value in site.node.attr.items()}
    names = sorted(name for name, value in attrs.items() if type(value) in (tuple, *_VALUES))
    if not names:
        return None
    # Nearly every op has a type, and few have a stride.
    weights = [1 if type(attrs[name]) is DType or name[0] == "_" else 4 for name in names]
    (name,) = site.random.choices(names, weights)
    return site.set(name, _changed(site, attrs[name]))


def _changed(site, value):
    if type(value) is not tuple:
        return site.some_value(type(value)) if type(value) in _VALUES else value
    if not value:
        return (site.some_value(int),) * site.random.choice([1, 2, 8])
    at = site.random.randrange(len(value))
    one_changed = (*value[:at], _changed(site, value[at]), *value[at + 1 :])
    return site.random.choice([(), value[1:], (*value, value[-1]), one_changed, one_changed])


def change_constant(site):
    """Axes, shapes and permutations are operands as often as they are attributes."""
    names = {text.partition(":")[0] for text in site.node.input}
    constants = [n for n in site.neighbours if n.name in names and n.op == "Const"]
    constants = [n for n in constants if "value" in n.attr and n.attr["value"].HasField("tensor")]
    if not constants:
        return None
    constant = site.random.choice(constants)
    tensor = from_proto(constant.attr["value"])
    if not (tensor.dtype.is_integer or tensor.dtype.is_float):
        return None
    array = tensor.array.copy()
    if array.size and tensor.dtype.is_integer and site.random.random() < 0.5:
        array.flat[site.random.randrange(array.size)] = site.random.choice([0, 1, 3, 5, 99])
        array *= site.random.choice([1, -1]) if array.dtype.kind == "i" else 1
    else:
        flat = array.ravel()
        array = site.random.choice([array[None], flat, flat[1:], flat[:0], flat.repeat(2)])
    constant.attr["value"].CopyFrom(to_proto(Tensor.of(array, tensor.dtype)))
    return f"{constant.name} = {array.ravel()[:8]} of shape {array.shape}"


def drop_input(site):
    inputs = site.node.input
    return inputs.pop(site.random.randrange(len(inputs))) if inputs else None


def drop_all_inputs(site):
    dropped = ", ".join(site.node.input)
    del site.node.input[:]
    return dropped or None


def add_input(site):
    text = site.some_tensor()
    site.node.input.insert(site.random.randint(0, site.operand_count), text)
    return text


def add_control_input(site):
    site.node.input.append(text := f"^{site.random.choice(site.neighbours).name}")
    return text


def replace_input(site):
    if not site.operand_count:
        return None
    position, text = site.random.randrange(site.operand_count), site.some_tensor()
    site.node.input[position] = text
    return f"{position} = {text}"


def drop_readers(site):
    """The node becomes an output of the graph: its readers take its first operand instead."""
    if not site.operand_count:
        return None
    for node in site.neighbours:
        for position, text in enumerate(node.input):
            if text.partition(":")[0] == site.node.name:
                node.input[position] = site.node.input[0]
    return f"for {site.node.input[0]}"


_WEIGHTS = {
    drop_attribute: 2,
    add_attribute: 3,
    retype_attribute: 2,
    change_attribute: 8,
    change_constant: 3,
    drop_input: 2,
    drop_all_inputs: 1,
    add_input: 2,
    add_control_input: 1,
    replace_input: 3,
    drop_readers: 1,
}


def mutate(graph, random):
    """Edits the GraphDef in one to three places, and returns a line on each."""
    done, count = [], random.choice([1, 1, 2, 3])
    while len(done) < count:
        if not done or random.random() < 0.7:
            site = Site(graph, random)
        (mutation,) = random.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
        if what := mutation(site):
            done.append(f"{mutation.__name__} of {site.place}: {what}")
    return done
