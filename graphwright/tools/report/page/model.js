// Gives names to the rows that graphs.py packs. A node has a `before` and an `after`, or only one.

const data = JSON.parse(byId("data").textContent), packed = JSON.parse(byId("rows").textContent);
const SIDES = ["before", "after"];
const RUNS = 1, WORKS = 2, IS_WEIGHT = 4;
const text = (number) => packed.texts[number];
const summaries = new Map(data.rules);

function unpackGraph({ tags, names, runs, called, outputs = [], nodes: rows }) {
  const graph = { tags, runs, called, before: names[0], after: names[1], isMain: names.every((name) => name === null) };
  graph.name = graph.isMain ? "main graph" : graph.before ?? graph.after;
  const nodes = graph.nodes = rows.map(([scope, prefix, last, , , , reasons], rank) =>
    ({ graph, name: text(prefix) + last, scope: text(scope), reasons: text(reasons), rank }));
  const nodesAt = (numbers) => numbers.map((number) => nodes[number]);
  rows.forEach(([, , , before, after, events], number) => {
    const node = nodes[number];
    [node.before, node.after] = [before, after].map((row) => {
      if (!row) return null;
      const [op, attrs, types, flags, inputs, controls = [], device, functions = [], opens = "", name = node.name] = row;
      return {
        name, op: text(op), attrs: text(attrs), types: text(types), device: text(device) ?? "", flags,
        inputs: nodesAt(inputs), controls: nodesAt(controls), functions, opens, readers: [],
      };
    });
    node.events = events.map(([event, other]) => {
      const [step, rule, what, relation] = text(event);
      return { step, rule, what, relation, other: nodes[other] };
    });
    node.runs = SIDES.some((side) => node[side]?.flags & RUNS);
    node.fate = fateOf(node);
  });
  graph.byKey = new Map();
  for (const node of nodes) {
    for (const side of SIDES) for (const input of new Set(node[side]?.inputs)) input[side].readers.push(node);
    // A new node is ordered just after its operands, and may have the name of one that has gone.
    if (!node.before) node.rank = node.after.inputs.reduce((rank, input) => Math.max(rank, input.rank), 0);
    for (node.key = node.name; graph.byKey.has(node.key);) node.key += "'";
    graph.byKey.set(node.key, node);
  }
  // Of several signatures, the one that the headline is about leads.
  const leading = new Set(outputs.flatMap((name) => graph.byKey.get(name) ?? []));
  for (const node of leading) {
    for (const side of SIDES) for (const source of node[side] ? [...node[side].inputs, ...node[side].controls] : []) leading.add(source);
  }
  for (const node of nodes) node.leads = node.runs && (!leading.size || leading.has(node));
  return graph;
}

function fateOf({ before, after, events }) {
  if (!before || !after) return after ? "added" : "removed";
  const differs = ["name", "op", "attrs", "device"].some((field) => before[field] !== after[field]);
  return differs || events.some((event) => event.what !== packed.inlined) ? "changed" : "kept";
}

const graphs = packed.graphs.map(unpackGraph), graphsByKey = new Map();
for (const graph of graphs) {
  for (graph.key = (graph.tags && `[${graph.tags}] `) + graph.name; graphsByKey.has(graph.key);) graph.key += "'";
  graphsByKey.set(graph.key, graph);
}

// Each function is a graph of its own, or else is drawn where a `call` opens it.
const functions = graphs.filter((graph) => !graph.isMain).map((graph) =>
  ({ name: graph.name, key: graph.key, runs: graph.runs, graph, callers: [] }));
const functionsByName = new Map(functions.flatMap((each) =>
  SIDES.map((side) => [`${each.graph.tags} ${side} ${each.graph[side]}`, each])));
for (const node of graphs.flatMap((graph) => graph.nodes.filter((x) => SIDES.some((side) => x[side]?.functions.length)))) {
  const { tags } = node.graph, opened = node.before?.opens || node.after?.opens;
  if (opened && !functionsByName.has(`${tags} before ${opened}`)) {
    functions.push({ name: opened, key: (tags && `[${tags}] `) + opened, runs: node.runs, call: node, callers: [] });
    for (const side of SIDES) functionsByName.set(`${tags} ${side} ${node[side]?.opens || opened}`, functions.at(-1));
  }
}
for (const node of graphs.flatMap((graph) => graph.nodes)) {
  for (const callee of new Set(SIDES.flatMap((side) => calleesOf(node, side)))) callee.callers.push(node);
}
functions.sort((a, b) => b.runs - a.runs || a.key.localeCompare(b.key, "en", { numeric: true }));

function calleesOf(node, side) {
  return (node[side]?.functions ?? []).map((name) => functionsByName.get(`${node.graph.tags} ${side} ${name}`)).filter(Boolean);
}

// The calls that lead to a node are left out of its name, as theirs say nothing.
function withoutCalls(graph, name) {
  const calls = graph.calls ??= new Set(graph.nodes.filter((x) => x.before?.opens || x.after?.opens).map((x) => x.name));
  return !calls.size ? name : name.split("/").map((part, i, parts) =>
    (i < parts.length - 1 && calls.has(parts.slice(0, i + 1).join("/")) ? "…" : part)).join("/").replace(/(…\/)+/g, "…/");
}

const shortName = (node) => (node.short ??= withoutCalls(node.graph, node.name));

