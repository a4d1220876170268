// Folds a graph by name scope. Both sides share the scopes, so the two panes always show the same one.

const MOST_ITEMS = 120, ITEMS_IN_A_RUN = 50, MOST_UNFOLDED = 32, MOST_INLINE = 2, MOST_NEIGHBOURS = 5, DEEPEST = 40;
const IDLE = "(not run)", BOUNDARIES = { _Arg: "(arguments)", _Retval: "(results)" };

// Constants and variables would double the boxes, and are listed with their readers instead.
const isDrawn = (node, side) => node[side] && !(node[side].flags & IS_WEIGHT);
const isScope = (item) => "children" in item;

function topOf(graph) {
  if (graph.top) return graph.top;
  const drawn = graph.nodes.filter((node) => SIDES.some((side) => isDrawn(node, side))).sort((a, b) => a.rank - b.rank);
  for (const node of drawn) {
    const { op } = node.after ?? node.before, group = Object.hasOwn(BOUNDARIES, op) && BOUNDARIES[op];
    node.path = [graph.runs && !node.runs && IDLE, ...(group ? [group] : node.scope.split("/"))].filter(Boolean);
  }
  graph.scopes = new Map();
  return graph.top = scopeOf(graph, "top", [], foldedItems(graph, drawn, []), "");
}

function foldedItems(graph, nodes, path) {
  let items = [...grouped(nodes, (node) => (path.length < DEEPEST && node.path[path.length]) || node)].map(([head, inner]) => {
    if (inner.length === 1 && head !== IDLE) return inner[0];
    const within = foldedItems(graph, inner, [...path, head]), [only] = within;
    if (within.length > 1 || !isScope(only)) return scopeOf(graph, head, [...path, head], within);
    return Object.assign(only, { label: `${head}/${only.label}` });
  });
  while (items.length > MOST_ITEMS) {
    const whole = items, prefix = prefixOf(path);
    items = Array.from({ length: Math.ceil(whole.length / ITEMS_IN_A_RUN) }, (_, i) => {
      const run = whole.slice(i * ITEMS_IN_A_RUN, (i + 1) * ITEMS_IN_A_RUN);
      const [first, last] = [run[0], run.at(-1)].map((item) => labelOf(item, prefix).split(" … "));
      return scopeOf(graph, `${first[0]} … ${last.at(-1)}`, path, run, `${path.join("/")} ${i} of ${whole.length}`);
    });
  }
  return items;
}

function scopeOf(graph, label, path, children, key = path.join("/")) {
  const scope = { label, key, children, prefix: prefixOf(path), isIdle: path[0] === IDLE, parent: null };
  for (const side of SIDES) scope[side] = children.reduce((n, x) => n + (isScope(x) ? x[side] : +!!isDrawn(x, side)), 0);
  for (const child of children) child.parent = scope;
  graph.scopes.set(key, scope);
  return scope;
}

const prefixOf = (path) => path.filter((part) => part !== IDLE).map((part) => `${part}/`).join("");
const labelOf = (item, prefix, name = item.name) =>
  (isScope(item) ? item.label : name.startsWith(prefix) ? name.slice(prefix.length) : name);
const nodesIn = (item) => (isScope(item) ? item.children.flatMap(nodesIn) : [item]);

// The scopes and nodes that get a box. A small scope shows all its nodes.
function itemsOf(scope, side) {
  return scope.children.flatMap((child) => {
    const isFolded = isScope(child) && child[side] > 0 &&
      (child.isIdle > scope.isIdle || (scope[side] > MOST_UNFOLDED && child[side] > MOST_INLINE));
    return isFolded ? [child] : nodesIn(child).filter((node) => isDrawn(node, side));
  });
}

// The items, then the nearest nodes outside, and the edges between them as [tail, head, isData].
function viewOf(scope, side) {
  const inside = itemsOf(scope, side), places = new Map(), edges = new Map(), outside = [new Map(), new Map()];
  inside.forEach((item, place) => nodesIn(item).forEach((node) => isDrawn(node, side) && places.set(node, place)));
  const join = (tail, head, isData) => tail !== head && edges.set(`${tail} ${head}`, [tail, head, isData || !!edges.get(`${tail} ${head}`)?.[2]]);
  const items = [...inside];
  const placeOf = (node, end) => {
    if (places.has(node) || !isDrawn(node, side)) return places.get(node);
    const known = outside[0].get(node) ?? outside[1].get(node);
    if (known !== undefined || outside[end].size === MOST_NEIGHBOURS || (node.runs === scope.isIdle && node.graph.runs)) return known;
    return outside[end].set(node, items.push(node) - 1).get(node);
  };
  for (const [node, place] of places) {
    const { inputs, controls, readers } = node[side];
    for (const source of new Set([...inputs, ...controls])) {
      const tail = placeOf(source, 0);
      if (tail !== undefined) join(tail, place, inputs.includes(source));
    }
    for (const reader of readers) {
      const head = places.has(reader) ? undefined : placeOf(reader, 1);
      if (head !== undefined) join(place, head, true);
    }
  }
  return { items, inside: inside.length, places, edges: [...edges.values()] };
}

// A constant has no box, so its first reader stands for it.
function drawnFor(node) {
  topOf(node.graph);
  if (node.parent) return node;
  const readers = SIDES.flatMap((side) => node[side]?.readers ?? []);
  return drawnFor(readers.find((reader) => reader.leads) ?? readers[0]);
}

// The widest scope in which the node has a box of its own, on each side that draws it.
function homeOf(node) {
  const drawn = drawnFor(node);
  let scope = drawn.parent;
  while (scope.parent && shows(scope.parent, drawn)) scope = scope.parent;
  return scope;
}

const shows = (scope, node) => SIDES.every((side) => !isDrawn(node, side) || itemsOf(scope, side).includes(node));

// A scope that holds nearly all that runs is unfolded from the start.
function firstScope(graph) {
  const size = (item) => nodesIn(item).filter((node) => node.leads || !graph.runs).length, top = topOf(graph);
  const least = Math.max(MOST_UNFOLDED, 0.8 * size(top));
  for (let scope = top, inner; ; scope = inner) {
    inner = scope.children.find((child) => size(child) >= least);
    if (!inner) return scope;
  }
}

