document.title = `${data.title}: graphwright report`;
fill(byId("title"), data.title);
fill(byId("subtitle"), `A ${data.format}, optimized by graphwright in ${data.time}`);
fill(byId("notes"),
  data.warnings.map((warning) => html("li", { class: "warning" }, `Warning: ${warning}`)),
  data.notes.map((note) => html("li", {}, note)));
showFigures();
if (data.accuracy) showAccuracy(data.accuracy);
showOps(OPS_AT_FIRST);
showTimeline();

document.body.append(svg("svg", { width: 0, height: 0, "aria-hidden": true }, svg("marker",
  { id: "arrow", markerWidth: 7, markerHeight: 6, refX: 7, refY: 3, orient: "auto" },
  svg("path", { d: "M0,0L7,3L0,6Z" }))));
const sizes = (graph) => SIDES.map((side) => graph[side]?.nodes.length.toLocaleString("en") ?? "none").join(" → ");
fill(byId("graphs"), graphs.map((graph, value) => html("option", { value }, `${graph.label} (${sizes(graph)})`)));
byId("graphs").hidden = graphs.length === 1;
byId("graphs").addEventListener("change", (event) => openGraph(graphs[event.target.value]));
byId("search").addEventListener("input", search);
openGraph(graphs[0]);
loadGraphviz().catch((error) => { withoutGraphviz = `This browser cannot draw the graph: ${error.message}`; }).then(() => {
  drawPanes();
  byId("explorer").removeAttribute("aria-busy");
});
