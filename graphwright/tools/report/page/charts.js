const OPS_AT_FIRST = 9;

function barRow(label, before, after, most, spelled) {
  const bar = (kind, y, amount) =>
    svg("rect", { class: kind, y, height: 7, width: `${most ? (100 * amount) / most : 0}%` });
  return [
    html("span", {}, label),
    svg("svg", { "aria-hidden": true }, bar("before", 0, before), bar("after", 8, after)),
    html("span", { class: "amounts" }, quiet(spelled[0], " → "), spelled[1]),
  ];
}

const barKey = (...more) => html("div", { class: "wide quiet" },
  SIDES.map((side) => html("span", { class: `key ${side}` }, side)), " \u2003", more);

function showOps(limit) {
  const most = data.ops.reduce((n, [, before, after]) => Math.max(n, before, after), 0);
  const rows = data.ops.slice(0, limit).map(([op, ...counts]) =>
    barRow(button(op, () => ask(`op:${op}`)), ...counts, most, counts.map((n) => n.toLocaleString("en"))));
  const more = data.ops.length > limit && button(`Show all ${data.ops.length} ops`, () => showOps(Infinity));
  fill(byId("ops"), rows, barKey(more));
}

function showFigures() {
  const change = (before, after) => {
    const percent = before ? Math.round((100 * (after - before)) / before) : 0;
    if (percent >= 200) return `, ${Math.round(after / before).toLocaleString("en")}x`;
    return percent ? `, ${percent < 0 ? "−" : "+"}${Math.abs(percent)}%` : "";
  };
  const headline = data.figures.filter(([label]) => !["parameters", "time of a run"].includes(label));
  fill(byId("headline"), headline.map(([label, before, after, was, is]) =>
    html("div", {}, label, html("b", {}, is), quiet(`from ${was}${change(before, after)}`))));
  fill(byId("costs"), data.figures.slice(2).map(([label, before, after, ...spelled]) =>
    barRow(label, before, after, Math.max(before, after), spelled)), barKey());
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
    class: rules.length ? "after" : "before", height: 18,
    x: `${(99.6 * start) / end}%`, width: `${Math.max((99.6 * seconds) / end, 0.4)}%`,
  }, svg("title", {}, [`${milliseconds(seconds)} in ${where || "the main graph"}`,
    ...rules.map(([rule, count]) => `${rule} × ${count}`)].join("\n")));
  fill(byId("timeline"), data.passes.map(([name, seconds, rules, error]) => [
    html("span", {}, name),
    svg("svg", {}, spans.filter(([step]) => step === name).map(bar)),
    quiet(milliseconds(seconds)),
    html("span", {}, error ? html("span", { class: "warning" }, `failed with ${error}`) :
      rules.sort((a, b) => b[1] - a[1]).map(([rule, count]) =>
        button([rule, quiet(`\u00a0${count.toLocaleString("en")}`)], () => ask(`rule:${rule}`)))),
  ]));
}

