// What the page says of the chosen node, or else of the scope; and of the function that is open.

const FATES = { removed: "removed", changed: "changed", added: "new", kept: "kept" };
const badge = (node) => html("span", { class: `badge ${node.fate}` }, FATES[node.fate]);
const link = (node) => button(nameNear(node, shown.node), () => choose(node), { title: node.name });
const functionLink = (callee) => button(callee.name, () => openFunction(callee));
const ruleLink = (rule, count) => button([rule, count && quiet(`\u00a0${amount(count)}`)],
  () => ask(`rule:${rule}`), { title: summaries.get(rule) ?? "" });
const section = (title, lines) => lines.some(Boolean) &&
  [html("h3", {}, title), html("ul", {}, lines.filter(Boolean).map((line) => html("li", {}, line)))];

// Of the scopes that two nodes share, only the innermost is named.
function nameNear(node, other) {
  const parts = shortName(node).split("/"), others = other?.graph === node.graph ? shortName(other).split("/") : [];
  const shared = parts.findIndex((part, i) => i === parts.length - 1 || part !== others[i]);
  return shared > 3 ? `…/${parts.slice(shared - 1).join("/").replace(/^…\//, "")}` : shortName(node);
}

// The node of the result that a removed one went into, through any others that went too.
function heirOf(node) {
  const trail = new Set([node]);
  for (const each of trail) {
    if (!each || each.after) return each;
    trail.add(each.events.at(-1)?.what === "Removed" ? each.events.at(-1).other : null);
  }
  return null;
}

function showDetails() {
  const { node, scope } = shown;
  if (!node) return fill(byId("details"), aboutScope(scope));
  const isRewritten = node.fate !== "kept";
  fill(byId("details"),
    html("p", { class: "wide" }, html("b", {}, node.name), " ", badge(node)),
    html("div", {}, section("What happened", happenings(node)),
      section(`Why it was not rewritten${isRewritten ? " further" : ""}`, reasons(node))),
    html("div", {}, SIDES.map((side) => node[side] && section(side === "before" ? "Before" : "After", description(node, side)))));
}

function aboutScope(scope) {
  const rules = nodesIn(scope).flatMap((node) => [...new Set(node.events.map((event) => event.rule))]).filter(Boolean);
  const counts = [...grouped(rules, (rule) => rule)].sort(([, a], [, b]) => b.length - a.length);
  return html("p", { class: "wide rules" }, quiet("Choose a node to see what happened to it, and why no more did. "),
    counts.length > 0 && [quiet("The rules that touched this scope's nodes:"), html("br"), counts.map(([rule, each]) => ruleLink(rule, each.length))]);
}

function happenings(node) {
  const { before, after, events, graph } = node, heir = !after && heirOf(node);
  const lines = events.map(({ step, rule, what, relation, other }) =>
    [what, rule && [" by ", ruleLink(rule)], quiet(` in the ${step} pass`), other && other !== node && [`, ${relation} `, link(other)]]);
  if (heir && heir !== events.at(-1).other) lines.push(["In the result, see ", link(heir)]);
  if (before && after && before.op !== after.op && !events.some(({ what }) => what.startsWith("Became"))) {
    lines.push(`It was ${before.op}, and is ${after.op}.`);
  }
  if (!data.spans) lines.push(quiet("A server does not say which rule touched a node."));
  else if (!after && events.at(-1)?.what !== "Removed") {
    lines.push(graph.isMain || graph.after ? "It went with its call, or when its function was copied." : fateOfFunction(graph));
  }
  return lines;
}

function reasons({ after, graph, reasons: stated }) {
  if (!after) return [];
  const silent = stated.filter(([words]) => !words);
  const isMeant = (key) => (graph.isMain ? key === after.name : key === `${after.name}@${graph.after}` || key === `${after.name}@${graph.before}`);
  return [
    ...data.skipped.filter(([key]) => isMeant(key)).map(([, step, why]) => `${step} skipped it: ${why}.`),
    ...stated.filter(([words]) => words).map(([words, rule, more, less]) => [rule && ["The rule ", ruleLink(rule), " "], words,
      more && [" Add ", html("code", { class: "more" }, more), "."], less && [" Leave out ", html("code", { class: "less" }, less), "."]]),
    silent.length > 0 && quiet("Its shapes or values do not suit ", joined(silent.map(([, rule]) => ruleLink(rule)), ", "), "."),
  ];
}

function description(node, side) {
  const { name, op, types, device, attrs, inputs, controls, readers, opens } = node[side], callees = calleesOf(node, side);
  const operand = (each) => [link(each), each[side].flags & IS_WEIGHT && quiet(` (${each[side].op === "Const" ? each[side].attrs : each[side].types})`)];
  return [
    [op, types && ` giving ${types}`, device && ` on ${device}`, attrs && quiet(` {${attrs}}`), name !== node.name && `, named ${name}`],
    inputs.length > 0 && [opens ? "Returns " : "Reads ", some(inputs, 8, operand)],
    controls.length > 0 && ["Runs after ", some(controls, 8, link)],
    readers.length > 0 && ["Read by ", some(readers, 8, link)],
    callees.length > 0 && ["Runs ", some(callees, 8, functionLink)],
  ];
}

function fateOfFunction(graph) {
  if (!graph.called) return "Nothing calls this function, so it was dropped.";
  return graph.runs ? "The nodes that called this function were replaced." : "No request runs this function, and nothing that is left calls it.";
}

// A caller in the main graph, or in a function that runs, comes first.
function callersOf(callee, most, show) {
  const callers = [...callee.callers].sort((a, b) => b.runs - a.runs);
  return callers.length > 0 && some(callers, most, show);
}

function showFunction() {
  const { graph } = shown, callee = functions.find((each) => each.graph === graph);
  byId("function").hidden = !callee;
  if (!callee) return;
  const callers = callersOf(callee, 4, (node) => [link(node), !node.graph.isMain && quiet(` in ${node.graph.name}`)]);
  fill(byId("function"), graph.runs ? "A request runs this function. " : "No request runs this function. ",
    callers ? ["It is called by ", callers, ". "] : graph.called && "Only Python or a gradient refers to it. ",
    graph.after && graph.after !== graph.name && quiet(`In the result it is ${graph.after}.`));
}

function fillMenu() {
  const size = (graph, side) => (graph.isMain || graph[side] ? amount(graph.nodes.filter((node) => isDrawn(node, side) && node.runs === graph.runs).length) : "none");
  const option = ({ key, graph }, more = "") => html("option", { value: key }, key,
    graph ? ` (${SIDES.map((side) => size(graph, side)).join(" → ")})` : " (drawn at its call)", more);
  const group = (label, members) => members.length > 0 && html("optgroup", { label: `${label} (${members.length})` },
    members.map((each) => option(each, each.callers.length ? [", called by ", callersOf(each, 1, shortName)] : "")));
  fill(byId("graphs"), graphs.filter((graph) => graph.isMain).map((graph) => option({ key: graph.key, graph })),
    group("Functions that a request runs", functions.filter((each) => each.runs)),
    group("Functions that no request runs", functions.filter((each) => !each.runs)));
  byId("graphs").hidden = byId("graphs").length === 1;
}

