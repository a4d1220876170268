// The place and the search are in the URL's fragment, so that Back, reloading and a link keep them.

const shown = { graph: null, scope: null, node: null, query: "" };

// Where to show a node or a function. A node that is in sight leaves the scope as it is.
function placeOf(each) {
  if (each.call) {
    const { graph } = each.call, inner = graph.nodes.find((node) => node.name.startsWith(`${each.call.name}/`) && drawnFor(node) === node);
    let scope = inner?.parent ?? homeOf(each.call);
    while (scope.parent?.prefix.startsWith(`${each.call.name}/`)) scope = scope.parent;
    return { graph, scope, node: each.call };
  }
  if (!each.fate) return { graph: each.graph, scope: firstScope(each.graph), node: null };
  const drawn = drawnFor(each), stays = each.graph === shown.graph && shows(shown.scope, drawn);
  return { graph: each.graph, scope: stays ? shown.scope : homeOf(each), node: each };
}

const choose = (node) => go(placeOf(node));
const openFunction = (callee) => go(placeOf(callee));

function go(place, { replace = false, isSearching = false, still = null } = {}) {
  show(place, still);
  const { graph, scope, node, query } = shown, fields = new URLSearchParams();
  if (graph !== graphs[0]) fields.set("graph", graph.key);
  fields.set("scope", scope.key);
  if (node) fields.set("node", node.key);
  if (query) fields.set("search", query);
  const fragment = `#${fields}`;
  history[replace || fragment === location.hash ? "replaceState" : "pushState"]({ isSearching }, "", fragment);
}

function show(place, still) {
  const { graph, scope } = shown;
  Object.assign(shown, place);
  if (shown.graph !== graph) showFunction();
  byId("graphs").value = functions.find((each) => each.call && each.call === shown.node)?.key ?? shown.graph.key;
  if (shown.scope !== scope) drawPanes();
  for (const side of SIDES) markChosen(side, side !== still);
  markResult();
  showDetails();
}

// Whatever the fragment names that this report lacks is passed over.
function followLocation() {
  const fields = new URLSearchParams(location.hash.slice(1)), graph = graphsByKey.get(fields.get("graph")) ?? graphs[0];
  const first = firstScope(graph), node = graph.byKey.get(fields.get("node")) ?? null, scope = graph.scopes.get(fields.get("scope"));
  shown.query = fields.get("search") ?? "";
  showResults();
  const found = !scope && (node ?? results[0]);
  show(found ? placeOf(found) : { graph, scope: scope ?? first, node });
}

