// Gives names to the rows that html.py packs.

const data = JSON.parse(byId("data").textContent);
const text = (number) => data.texts[number];
const SIDES = ["before", "after"];

function unpackSide(side) {
  if (!side) return null;
  const nodes = side.nodes.map(([name, op, types, attrs, device, view, inputs, controls, functions], number) => ({
    name, op: text(op), types: text(types), attrs: text(attrs), device: text(device),
    view, inputs, controls, functions, number, readers: [],
  }));
  for (const node of nodes) for (const input of new Set(node.inputs)) nodes[input].readers.push(node.number);
  const views = side.views.map(([label, scope, size, parent, items, inside, edges]) => ({
    label, scope, size, parent, items, inside, edges,
  }));
  return { nodes, views, byName: new Map(nodes.map((node) => [node.name, node])) };
}

const graphs = data.graphs.map((graph) => ({
  function: graph.function,
  tags: graph.tags,
  label: (graph.tags ? `[${graph.tags}] ` : "") + (graph.function || "main graph"),
  before: unpackSide(graph.before),
  after: unpackSide(graph.after),
  changes: new Map(graph.changes),
  events: new Map(graph.events.map(([name, events]) => [name, events.map((event) => {
    const [step, rule, what, other] = event.map(text);
    return { step, rule, what, other };
  })])),
  reasons: graph.reasons,
}));

function fate(graph, name) {
  const [was, is] = SIDES.map((side) => graph[side]?.byName.has(name));
  if (was && is) return graph.changes.has(name) ? "changed" : "kept";
  return is ? "added" : "removed";
}

