const MOST_RESULTS = 100;
const FATES = { removed: "removed", changed: "changed", added: "new", kept: "kept" };

// Every name that the original or the result has, or that existed in between.
const entries = graphs.flatMap((graph) => {
  const names = new Set([...(graph.before?.byName.keys() ?? []), ...(graph.after?.byName.keys() ?? []), ...graph.events.keys()]);
  return [...names].map((name) => ({ graph, name, lowered: name.toLowerCase() }));
});

const withoutPort = (name) => name.replace(/^\^|:\d+$/g, "");

function matcher(query) {
  const [, kind, wanted] = query.match(/^(op:|rule:)?(.*)$/s);
  const isKnown = (pairs) => pairs.some(([name]) => name === wanted);
  const isExact = kind === "op:" ? isKnown(data.ops) : data.passes.some(([, , rules]) => isKnown(rules));
  const fits = (name) => (isExact ? name === wanted : name?.toLowerCase().includes(wanted.toLowerCase()));
  if (kind === "op:") return ({ graph, name }) => SIDES.some((side) => fits(graph[side]?.byName.get(name)?.op));
  if (kind === "rule:") return ({ graph, name }) => graph.events.get(name)?.some((event) => fits(event.rule));
  const lowered = withoutPort(wanted).toLowerCase();
  return (entry) => entry.lowered.includes(lowered);
}

function search() {
  const query = byId("search").value.trim();
  byId("answer").hidden = !query && shown.chosen === null;
  const found = query ? entries.filter(matcher(query)) : [];
  const name = withoutPort(query);
  const whole = found.filter((entry) => entry.name === name), tails = found.filter((entry) => entry.name.endsWith(name));
  const listed = [...new Set([whole, tails, found].flatMap((each) => each.slice(0, MOST_RESULTS)))].slice(0, MOST_RESULTS);
  fill(byId("count"), query && counted(found.length, "node") + (found.length > listed.length ? `; the first ${listed.length}:` : ""));
  fill(byId("results"), listed.map((entry) => html("li", {}, mention(entry))));
  if (listed.length) choose(listed[0].graph, listed[0].name);
  else fill(byId("details"));
}

function ask(query) {
  byId("search").value = query;
  search();
  byId("explorer").scrollIntoView();
}

const link = (graph, name) => button(name, () => choose(graph, name));
const badge = (kind) => html("span", { class: kind }, FATES[kind]);

function mention({ graph, name }) {
  return [link(graph, name), " ", graph.function && quiet(`in ${graph.function} `), badge(fate(graph, name))];
}

// The nearest node downstream that the other side has too.
function counterpart(graph, side, name) {
  const other = graph[SIDES.find((each) => each !== side)], reached = new Set([graph[side].byName.get(name)]);
  for (const node of reached) {
    if (other?.byName.has(node.name)) return other.byName.get(node.name);
    for (const number of node.readers) reached.add(graph[side].nodes[number]);
  }
  return null;
}

function choose(graph, name) {
  if (graph !== shown.graph) shown.before = shown.after = 0;
  Object.assign(shown, { graph, chosen: name });
  const present = SIDES.filter((side) => graph[side]?.byName.has(name));
  for (const side of SIDES) {
    const node = graph[side]?.byName.get(name) ?? (present.length ? counterpart(graph, present[0], name) : null);
    if (node) shown[side] = node.view;
  }
  drawPanes();
  byId("answer").hidden = false;
  const section = (title, lines) => lines.length > 0 &&
    [html("h3", {}, title), html("ul", {}, lines.map((line) => html("li", {}, line)))];
  fill(byId("details"),
    html("p", {}, html("b", {}, name), " ", badge(fate(graph, name))),
    section("What happened", happenings(graph, name)),
    section(graph.events.has(name) ? "Why it was not rewritten further" : "Why it was not rewritten", reasons(graph, name)),
    present.map((side) => section(side === "before" ? "Before" : "After", description(graph, side, name))));
}

function happenings(graph, name) {
  const lines = (graph.events.get(name) ?? []).map(({ step, rule, what, other }) => {
    const isRenaming = what.startsWith("renamed");
    return [what[0].toUpperCase() + what.slice(1), isRenaming && [" ", link(graph, other)],
      rule && [" by ", button(rule, () => ask(`rule:${rule}`))], quiet(` in ${step}`),
      other && !isRenaming && [", at ", link(graph, other)]];
  });
  if (graph.changes.has(name)) lines.push(`Difference: ${graph.changes.get(name)}`);
  if (!graph.after) {
    // Inlining puts the call's name before a node's own, and a copy of a function keeps it.
    const isCopy = (entry) => entry.graph !== graph && entry.graph.after && !entry.graph.before?.byName.has(entry.name) &&
      (entry.name === name || entry.name.endsWith(`/${name}`));
    const copies = entries.filter(isCopy).slice(0, 8);
    lines.push(copies.length ? "Its function has gone. Inlining or copying it made nodes of its name:" :
      "Its function has gone: it was not needed, or was inlined and this node was not needed.", ...copies.map(mention));
  }
  if (!data.spans) lines.push(quiet("A server does not say which rule touched a node."));
  return lines;
}

function reasons(graph, name) {
  const node = graph.after?.byName.get(name), key = graph.function ? `${name}@${graph.function}` : name;
  const skips = data.skipped.filter(([skipped]) => skipped === key).map(([, step, why]) => `${step} skipped it: ${why}.`);
  return node ? [...skips, ...graph.reasons[node.number].map(text)] : [];
}

function description(graph, side, name) {
  const { nodes, byName } = graph[side], node = byName.get(name);
  const some = (numbers) => [joined(numbers.slice(0, 12).map((i) =>
    [link(graph, nodes[i].name), nodes[i].op === "Const" && quiet(` (${nodes[i].attrs})`)]), ", "),
  numbers.length > 12 && ` and ${numbers.length - 12} more`];
  const callees = graphs.filter((other) => other.tags === graph.tags && node.functions.includes(other.function));
  return [
    [node.op, node.types && ` giving ${node.types}`, node.device && ` on ${node.device}`, node.attrs && quiet(` {${node.attrs}}`)],
    node.inputs.length > 0 && ["Reads ", some(node.inputs)],
    node.controls.length > 0 && ["Control inputs: ", some(node.controls)],
    node.readers.length > 0 && ["Read by ", some(node.readers)],
    callees.length > 0 && ["Runs ", joined(callees.map((callee) => button(callee.function, () => openGraph(callee))), ", ")],
  ].filter(Boolean);
}

// A scope that holds nearly everything is unfolded from the start.
function firstView({ views }) {
  return views.findLastIndex((view) => view.size >= 0.9 * views[0].size);
}

function openGraph(graph) {
  shown.graph = graph;
  for (const side of SIDES) shown[side] = graph[side] ? firstView(graph[side]) : 0;
  drawPanes();
}

