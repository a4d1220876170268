document.title = `${data.title}: graphwright report`;
fill(byId("title"), data.title);
fill(byId("subtitle"), data.subtitle);
showHeadline();
if (data.accuracy) showAccuracy(data.accuracy);
showOps(OPS_AT_FIRST);
showTimeline();
fillMenu();

byId("graphs").addEventListener("change", ({ target: { value } }) =>
  openFunction(functions.find((each) => each.key === value) ?? { graph: graphsByKey.get(value) }));
byId("search").addEventListener("input", ({ target }) => search(target.value, !!history.state?.isSearching));
for (const id of ["search", "results"]) byId(id).addEventListener("keydown", stepThroughResults);
for (const side of SIDES) {
  byId(side).querySelector("nav").append(button("zoom out", () => zoom(side, 1 / ZOOM_STEP)), button("zoom in", () => zoom(side, ZOOM_STEP)));
}
addEventListener("popstate", followLocation);
followLocation();
if (location.hash) byId("explorer").scrollIntoView();
loadGraphviz().catch((error) => { withoutGraphviz = `This browser cannot draw the graph: ${error.message}`; }).then(() => {
  drawPanes();
  show({});
  byId("explorer").removeAttribute("aria-busy");
});
