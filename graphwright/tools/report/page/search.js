const MOST_RESULTS = 100;
let results = [];

const lower = (words) => words.toLowerCase();
const opsOf = (node) => SIDES.flatMap((side) => node[side]?.op ?? []);
const rulesOf = (node) => node.events.map((event) => event.rule);
const namesOf = (node) => [node.name, shortName(node).replaceAll("…/", ""), node.after?.name ?? ""];
const FIELDS = { "": [namesOf, opsOf, rulesOf], "op:": [opsOf], "rule:": [rulesOf] };
const everything = graphs.flatMap((graph) => graph.nodes);

// How well a word fits: 0 for a whole name, op or rule; 1 for the end of one; 2 for a part.
function closeness(word, candidates) {
  let best = Infinity;
  for (const candidate of candidates.map(lower)) {
    if (candidate.includes(word)) best = Math.min(best, candidate === word ? 0 : candidate.endsWith(word) ? 1 : 2);
  }
  return best;
}

// Each word of the query must fit. What a request runs comes first, and constants come last.
function find(query) {
  const terms = lower(query).split(/\s+/).filter(Boolean).map((term) => term.match(/^(op:|rule:)?\^?(.*?)(:\d+)?$/s));
  const scoreOf = (fields) => {
    let total = 0;
    for (const [, kind = "", word] of terms) if ((total += fields(kind, word)) === Infinity) break;
    return total;
  };
  const ofNode = (node) => (node.name === query ? -1 :
    scoreOf((kind, word) => closeness(word, FIELDS[kind].flatMap((field) => field(node)))));
  const ofFunction = (each) => scoreOf((kind, word) => (kind ? Infinity : closeness(word, [each.name, each.graph?.after ?? ""])));
  let found = [...functions.map((each) => [each, ofFunction(each)]), ...everything.map((node) => [node, ofNode(node)])]
    .filter(([, score]) => score < Infinity);
  // With a prefix, a whole name such as op:Add leaves out AddV2.
  if (terms.every(([, kind]) => kind) && found.some(([, score]) => !score)) found = found.filter(([, score]) => !score);
  const lateness = ([each, score]) => (score < 0 ? -1 : 100 * !each.runs + 50 * (each.leads === false) + 2 * score + +(!!each.fate && !SIDES.some((side) => isDrawn(each, side))));
  return found.map((each) => [each[0], lateness(each)]).sort((a, b) => a[1] - b[1]).map(([each]) => each);
}

function showResults() {
  const query = shown.query.trim(), found = query ? find(query) : [], nodes = found.filter((each) => each.fate).length;
  if (byId("search").value !== shown.query) byId("search").value = shown.query;
  byId("answer").hidden = !query;
  byId("search").setAttribute("aria-expanded", !!query);
  results = found.slice(0, MOST_RESULTS);
  fill(byId("count"), [(nodes || !found.length) && counted(nodes, "node"), found.length > nodes && counted(found.length - nodes, "function")].filter(Boolean).join(" and "),
    found.length > results.length && `; the first ${results.length}`);
  fill(byId("results"), results.map((each, i) =>
    html("li", { id: `result-${i}`, role: "option", title: each.name, onclick: () => go(placeOf(each)) }, mention(each))));
}

function mention(each) {
  if (!each.fate) return [html("span", { class: "badge" }, "function"), ` ${each.name}`, !each.runs && quiet(" not run")];
  return [badge(each), ` ${shortName(each)} `, quiet([...new Set(opsOf(each))].join(" → "),
    !each.graph.isMain && ` in ${each.graph.name}`, each.runs ? !each.leads && ", for another signature" : ", not run")];
}

function markResult() {
  const list = byId("results"), current = results.findIndex((each) => (shown.node ? shown.node === (each.call ?? each) : !each.fate && each.graph === shown.graph));
  [...list.children].forEach((item, i) => item.setAttribute("aria-selected", i === current));
  for (const owner of [list, byId("search")]) owner.setAttribute("aria-activedescendant", current < 0 ? "" : `result-${current}`);
  const item = list.children[current];
  if (item) list.scrollTop = Math.min(item.offsetTop, Math.max(list.scrollTop, item.offsetTop + item.offsetHeight - list.clientHeight));
  return current;
}

// All keys of one search, and all steps through its results, make one entry of the browser's history.
function search(query, replace) {
  shown.query = query;
  showResults();
  go(results.length ? placeOf(results[0]) : { node: null }, { replace, isSearching: true });
  if (byId("before").getBoundingClientRect().bottom > innerHeight) byId("explorer").scrollIntoView();
}

function stepThroughResults(event) {
  const step = { ArrowDown: 1, ArrowUp: -1, Enter: 0 }[event.key];
  if (step === undefined || !results.length) return;
  event.preventDefault();
  const next = results[Math.max(0, Math.min(results.length - 1, markResult() + step))];
  go(placeOf(next), { replace: !!history.state?.isSearching, isSearching: step !== 0 });
}

function ask(query) {
  search(query, false);
  byId("explorer").scrollIntoView();
  byId("search").focus({ preventScroll: true });
}

