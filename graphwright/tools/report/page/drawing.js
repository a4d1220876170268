const MARGIN = 12, LONGEST_LABEL = 34, SMALLEST_SCALE = 0.85, ZOOM_STEP = 1.4;
const panes = { before: {}, after: {} };
let withoutGraphviz = "Drawing…";

function drawPanes() {
  const path = [];
  for (let at = shown.scope; at; at = at.parent) {
    const scope = at;
    path.unshift(button(scope.label, () => go({ scope }), { "data-key": scope.key }));
  }
  fill(byId("path"), joined(path, " / "));
  SIDES.forEach(drawPane);
}

function drawPane(side) {
  const { graph, scope } = shown, canvas = byId(side).querySelector(".canvas");
  fill(byId(side).querySelector(".size"), counted(scope[side], "node"));
  panes[side] = {};
  if (!scope[side] || !graphviz) return fill(canvas, html("p", { class: "quiet" }, scope[side] ? withoutGraphviz : whyEmpty(graph, scope, side)));
  const view = (scope.views ??= {})[side] ??= laidOut(scope, side);
  const [width, height] = view.size.map((n) => n + 2 * MARGIN), boxes = view.items.map((_, i) => drawBox(side, view, i));
  const picture = svg("svg", { viewBox: `${-MARGIN} ${-MARGIN} ${width} ${height}` },
    view.edges.map((edge, i) => drawEdge(view, edge, view.curves[i])), boxes);
  panes[side] = { canvas, picture, view, boxes, width, height };
  resize(side, Math.max(SMALLEST_SCALE, Math.min(1, (canvas.clientWidth - 16) / width)));
  fill(canvas, picture);
  const tops = view.boxes.map(([, y]) => y);
  centre(side, tops.indexOf(Math.min(...tops.slice(0, view.inside))));
  canvas.scrollTop = 0;
}

function whyEmpty(graph, scope, side) {
  if (side === "before") return graph.isMain || graph.before ? "All of this scope is new." : "A pass made this function.";
  if (!graph.isMain && !graph.after) return fateOfFunction(graph);
  const heirs = [...new Set(nodesIn(scope).map(heirOf))].filter((heir) => heir && isDrawn(heir, side));
  return ["Nothing of this scope is left. ", heirs.length > 0 && ["Its nodes gave way to ", some(heirs, 6, link)]];
}

function laidOut(scope, side) {
  const view = viewOf(scope, side), cut = (words) => (words.length > LONGEST_LABEL ? `…${words.slice(1 - LONGEST_LABEL)}` : words);
  const short = (name) => withoutCalls(shown.graph, name);
  view.lines = view.items.map((item) => [
    labelOf(item, short(scope.prefix), short(item[side].name ?? "")), isScope(item) ? counted(item[side], "node") : item[side].op].map(cut));
  const widths = view.lines.map((lines) => 7 * Math.max(...lines.map((line) => line.length)) + 16);
  return { ...view, ...layOut(widths, view.edges) };
}

function resize(side, scale) {
  const { picture, width, height } = Object.assign(panes[side], { scale });
  picture.setAttribute("width", width * scale);
  picture.setAttribute("height", height * scale);
}

// What is in the middle of the pane stays there.
function zoom(side, factor) {
  const { canvas, scale } = panes[side];
  if (!canvas) return;
  const x = (canvas.scrollLeft + canvas.clientWidth / 2) / canvas.scrollWidth;
  const y = (canvas.scrollTop + canvas.clientHeight / 2) / canvas.scrollHeight;
  resize(side, scale * factor);
  canvas.scrollTo(x * canvas.scrollWidth - canvas.clientWidth / 2, y * canvas.scrollHeight - canvas.clientHeight / 2);
}

function centre(side, place) {
  const { canvas, view, scale } = panes[side], [x, y] = view.boxes[place].map((n) => (n + MARGIN) * scale);
  canvas.scrollTo(x - canvas.clientWidth / 2, y - canvas.clientHeight / 2);
}

// Marks the node, or what stands for it on that side. A pane scrolls only if that is out of sight.
function markChosen(side, mayScroll) {
  const { canvas, view, boxes } = panes[side], { node } = shown;
  if (!view) return;
  const near = node && [node, drawnFor(node), heirOf(node)].find((each) => view.places.has(each));
  const place = view.places.get(near);
  boxes.forEach((box, i) => {
    box.classList.toggle("chosen", i === place && near === node);
    box.classList.toggle("near", i === place && near !== node);
  });
  if (!near || !mayScroll) return;
  const [inner, outer] = [boxes[place], canvas].map((each) => each.getBoundingClientRect());
  if (inner.left < outer.left || inner.right > outer.right || inner.top < outer.top || inner.bottom > outer.bottom) centre(side, place);
}

function drawEdge(view, [tail, head, isData], points) {
  const [from, to] = [view.boxes[tail], view.boxes[head]], half = BOX_HEIGHT / 2;
  const d = points ? `M${points.slice(0, 2)}C${points.slice(2)}` : `M${from[0]},${from[1] + half}L${to[0]},${to[1] - half}`;
  return svg("path", { class: isData ? "edge" : "edge control", d });
}

function drawBox(side, view, place) {
  const item = view.items[place], [x, y, width] = view.boxes[place], height = BOX_HEIGHT, [first, second] = view.lines[place];
  const isInside = place < view.inside, isFolded = isScope(item);
  const act = () => (isFolded ? go({ scope: item }) : isInside ? go({ node: item }, { still: side }) : choose(item));
  const onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    act();
  };
  return svg("g", {
    class: `box ${isFolded ? "scope" : "node"}${isInside ? "" : " outside"}`, transform: `translate(${x - width / 2},${y - height / 2})`,
    tabindex: 0, role: "button", "data-key": item.key, onclick: act, onkeydown,
  },
    svg("title", {}, isFolded ? item.label : `${item[side].name}\n${item[side].op} ${item[side].types}`),
    svg("rect", { class: item.fate ?? "", width, height, rx: isFolded ? 9 : 3 }),
    isFolded && drawShares(nodesIn(item).filter((node) => isDrawn(node, side)), width),
    svg("text", { x: width / 2, y: 15 }, first),
    svg("text", { x: width / 2, y: 29, class: "quiet" }, second));
}

// A strip under a folded scope shows what became of the nodes in it.
function drawShares(nodes, width) {
  let x = 8;
  return ["removed", "changed", "added"].map((fate) => {
    const share = ((width - 16) * nodes.filter((node) => node.fate === fate).length) / nodes.length;
    return svg("rect", { class: `share ${fate}`, x: (x += share) - share, y: BOX_HEIGHT - 5, width: share, height: 3 });
  });
}

