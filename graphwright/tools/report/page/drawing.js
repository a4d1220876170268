const MARGIN = 12;
const shown = { graph: graphs[0], before: 0, after: 0, chosen: null, zoom: { before: 0, after: 0 } };
let withoutGraphviz = "Drawing…";

// Opens a view on one side, and on the other the nearest scope to it.
function unfold(side, number) {
  const { scope, label } = shown.graph[side].views[number];
  for (const each of SIDES) {
    const views = shown.graph[each]?.views ?? [];
    let best = views.findIndex((view) => view.scope === scope && view.label === label);
    if (best < 0) {
      best = 0;
      views.forEach((view, i) => {
        if (scope.startsWith(view.scope) && view.scope.length > views[best].scope.length) best = i;
      });
    }
    shown[each] = each === side ? number : best;
  }
  drawPanes();
}

function drawPanes() {
  byId("graphs").value = graphs.indexOf(shown.graph);
  for (const side of SIDES) {
    shown.zoom[side] = 0;
    drawPane(side);
  }
}

function drawPane(side) {
  const picture = shown.graph[side], pane = byId(side), canvas = html("div", { class: "canvas" });
  const title = html("b", {}, side === "before" ? "Before" : "After");
  if (!picture || !graphviz) {
    const reason = picture ? withoutGraphviz : side === "before" ? "A pass made this function." : "This function was inlined, replaced by a copy, or not needed.";
    fill(pane, html("nav", {}, title), canvas);
    return fill(canvas, html("p", { class: "quiet" }, reason));
  }
  const path = [];
  for (let at = shown[side]; at !== null; at = picture.views[at].parent) {
    path.unshift(button(picture.views[at].label || "top", () => unfold(side, at)));
  }
  const view = picture.views[shown[side]];
  view.layout ??= layOut(view.items.map((item) => item[2]), view.edges);
  const [width, height] = view.layout.size.map((n) => n + 2 * MARGIN);
  const zoom = (by) => () => { shown.zoom[side] += by; drawPane(side); };
  fill(pane, html("nav", {}, title, html("span", { class: "path" }, joined(path, " / ")),
    button("zoom out", zoom(-1)), button("zoom in", zoom(1))), canvas);
  const scale = Math.max(0.7, Math.min(1, (canvas.clientWidth - 16) / width)) * 1.4 ** shown.zoom[side];
  fill(canvas, svg("svg", { viewBox: `${-MARGIN} ${-MARGIN} ${width} ${height}`, width: width * scale, height: height * scale },
    view.edges.map((edge, i) => drawEdge(view, edge, view.layout.curves[i])),
    view.items.map((item, i) => drawBox(side, view, item, i))));
  const boxes = [...canvas.querySelectorAll(".box")];
  const chosen = boxes.findIndex((box) => box.classList.contains("chosen"));
  const top = view.layout.boxes.reduce((a, b) => (b[1] < a[1] ? b : a), view.layout.boxes[0]);
  const [x, y] = view.layout.boxes[chosen] ?? top ?? [0, 0];
  canvas.scrollTo(x * scale - canvas.clientWidth / 2, y * scale - canvas.clientHeight / 2);
}

function drawEdge(view, [tail, head, isData], points) {
  const [from, to] = [view.layout.boxes[tail], view.layout.boxes[head]], half = BOX_HEIGHT / 2;
  const d = points ? `M${points.slice(0, 2)}C${points.slice(2)}` : `M${from[0]},${from[1] + half}L${to[0]},${to[1] - half}`;
  return svg("path", { class: isData ? "edge" : "edge control", d });
}

function drawBox(side, view, [number, label], place) {
  const picture = shown.graph[side], [x, y, width] = view.layout.boxes[place], height = BOX_HEIGHT;
  const node = picture.nodes[number], inner = picture.views[~number];
  const kinds = ["box", node ? "node" : "scope", place >= view.inside && "outside", node && node.name === shown.chosen && "chosen"];
  const act = () => (node ? choose(shown.graph, node.name) : unfold(side, ~number));
  const box = svg("g", {
    class: kinds.filter(Boolean).join(" "), transform: `translate(${x - width / 2},${y - height / 2})`,
    tabindex: 0, role: "button", onclick: act,
  },
    svg("title", {}, node ? `${node.name}\n${node.op} ${node.types}` : inner.label),
    svg("rect", { class: node ? fate(shown.graph, node.name) : "", width, height, rx: node ? 3 : 9 }),
    inner && place < view.inside && drawShares(picture, inner, width),
    svg("text", { x: width / 2, y: 15 }, text(label)),
    svg("text", { x: width / 2, y: 29, class: "quiet" }, node ? node.op.slice(0, 34) : counted(inner.size, "node")));
  box.addEventListener("keydown", (event) => event.key === "Enter" && act());
  return box;
}

// A strip under a folded scope shows what became of the nodes in it.
function drawShares(picture, view, width) {
  const counts = { removed: 0, changed: 0, added: 0, kept: 0 }, pending = [view];
  for (const each of pending) {
    for (const [number] of each.items.slice(0, each.inside)) {
      if (number < 0) pending.push(picture.views[~number]);
      else counts[fate(shown.graph, picture.nodes[number].name)]++;
    }
  }
  let x = 8;
  return ["removed", "changed", "added"].map((kind) => {
    const share = ((width - 16) * counts[kind]) / view.size;
    return svg("rect", { class: `share ${kind}`, x: (x += share) - share, y: BOX_HEIGHT - 5, width: share, height: 3 });
  });
}

