const OPS_AT_FIRST = 16;

const withFlags = (words) => words.split(/(?<= )(--[a-z-]+)/).map((part, i) => (i % 2 ? code(part) : part));

function showHeadline() {
  const tile = ([label, before, after, change]) => html("div", {}, label, html("b", {}, after),
    before && quiet(before === after ? "as before" : `from ${before}${change && `, ${change.replace("-", "−")}`}`));
  fill(byId("facts"), data.facts.map(tile));
  fill(byId("estimates"), data.estimates.map(tile));
  fill(byId("conditions"), data.conditions.map((line) => withFlags(`${line}. `)));
  fill(byId("steps"), data.steps.map(([flags, gain]) => html("li", {}, html("b", {}, "Next: "), code(flags), ` ${gain}.`)));
  fill(byId("notes"),
    data.warnings.map((warning) => html("li", { class: "warning" }, `Warning: ${warning}`)),
    data.notes.map((note) => html("li", {}, withFlags(note))));
}

function showOps(limit) {
  const counts = new Map();
  for (const node of graphs.flatMap((graph) => graph.nodes.filter((each) => each.leads))) {
    SIDES.forEach((side, i) => {
      const { op, flags } = node[side] ?? {};
      if (flags & RUNS && flags & WORKS) (counts.get(op) ?? counts.set(op, [0, 0]).get(op))[i]++;
    });
  }
  const ops = [...counts].sort(([, a], [, b]) => b[0] + b[1] - a[0] - a[1]), most = Math.max(...[...counts.values()].flat());
  const bar = (side, i, count) => svg("rect", { class: side, y: 8 * i, height: 7, width: `${(100 * count) / most}%` });
  fill(byId("ops"), ops.slice(0, limit).map(([op, both]) => [
    html("span", {}, button(op, () => ask(`op:${op}`))),
    svg("svg", { "aria-hidden": true }, SIDES.map((side, i) => bar(side, i, both[i]))),
    html("span", { class: "amounts" }, quiet(amount(both[0]), " → "), amount(both[1])),
  ]), html("div", { class: "wide quiet" }, SIDES.map((side) => html("span", { class: `key ${side}` }, side)), " \u2003",
    ops.length > limit && button(`Show all ${ops.length} ops`, () => showOps(Infinity))));
}

function showAccuracy({ method, outputs, shares, stayed }) {
  byId("accuracy").hidden = false;
  fill(byId("method"), method);
  fill(byId("errors"), outputs.map(([name, error, top]) =>
    html("li", {}, `${name}: `, html("b", {}, error), top && `, and the top class agrees in ${top}`)));
  fill(byId("shares"), shares.map(([name, share]) => [
    html("span", {}, name),
    svg("svg", { "aria-hidden": true }, svg("rect", { class: "after", y: 4, height: 7, width: `${100 * share}%` })),
    html("span", { class: "amounts" }, `${(100 * share).toFixed(1)}%`),
  ]));
  fill(byId("stayed"), [...new Set(stayed.map(([, why]) => why))].map((reason) => {
    const names = stayed.filter(([, why]) => why === reason).map(([name]) => name);
    return html("details", {}, html("summary", {}, `${counted(names.length, "layer")} stayed (${reason})`),
      html("ul", {}, names.map((name) => html("li", {}, button(name, () => ask(name))))));
  }));
}

const milliseconds = (seconds) => `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;

function showTimeline() {
  // A server's report has each pass's total only, so the passes are then laid end to end.
  let clock = 0;
  const spans = data.spans ??
    data.passes.map(([name, seconds, rules]) => [name, "", (clock += seconds) - seconds, seconds, rules]);
  const end = spans.reduce((latest, [, , start, seconds]) => Math.max(latest, start + seconds), 1e-9);
  const bar = ([, where, start, seconds, rules]) => svg("rect", {
    class: rules.length ? "after" : "before", height: 14,
    x: `${(99.6 * start) / end}%`, width: `${Math.max((99.6 * seconds) / end, 0.4)}%`,
  }, svg("title", {}, [`${milliseconds(seconds)} in ${where || "the main graph"}`,
    ...rules.map(([rule, count]) => `${rule} × ${count}`)].join("\n")));
  fill(byId("timeline"), data.passes.map(([name, seconds, rules, error]) => html("div", {},
    html("b", {}, name),
    svg("svg", {}, spans.filter(([step]) => step === name).map(bar)),
    quiet(milliseconds(seconds)),
    (error || rules.length > 0) && html("p", {}, error ? html("span", { class: "warning" }, `failed with ${error}`) :
      rules.sort((a, b) => b[1] - a[1]).map(([rule, count]) => ruleLink(rule, count))))));
}

