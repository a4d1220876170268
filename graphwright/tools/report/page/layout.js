// Places boxes and edges with Graphviz, which the page holds as WebAssembly.
// Graphviz is given sizes only, and never a model's names.

const BOX_HEIGHT = 38, POINTS_PER_INCH = 72;
const MOST_CURVED_EDGES = 150, MOST_RANKING_EDGES_INTO_A_BOX = 3;
let graphviz;

async function loadGraphviz() {
  const packed = Uint8Array.from(atob(byId("graphviz").textContent), (c) => c.charCodeAt(0));
  const unpacked = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  // It needs no system: its environment is empty, and every other call fails with EBADF.
  const environ_sizes_get = (...addresses) => {
    for (const address of addresses) new DataView(graphviz.memory.buffer).setUint32(address, 0);
    return 0;
  };
  const system = new Proxy({ environ_sizes_get }, { get: (calls, name) => calls[name] ?? (() => 8) });
  const program = await new Response(unpacked).arrayBuffer();
  graphviz = (await WebAssembly.instantiate(program, { wasi_snapshot_preview1: system })).instance.exports;
}

// Runs dot, and returns the words of each line of its "plain" format.
function runDot(source) {
  const bytes = (address, length) => new Uint8Array(graphviz.memory.buffer, address, length);
  const operands = [source, "plain", "dot", "size"].map((string) => {
    const address = graphviz.malloc(string.length + 1);
    bytes(address).set(new TextEncoder().encode(`${string}\0`));
    return address;
  });
  const result = graphviz.graphviz_render(...operands);
  if (!result) throw new Error("Graphviz found no layout");
  const size = new DataView(graphviz.memory.buffer).getUint32(operands[3], true);
  const output = new TextDecoder().decode(bytes(result, size));
  for (const address of [result, ...operands]) graphviz.graphviz_free(address);
  return output.replaceAll("\\\n", "").split("\n").map((line) => line.split(" "));
}

// Returns the size, each box's centre and width, and each edge's curve if it has one.
function layOut(widths, edges) {
  const routed = edges.length <= MOST_CURVED_EDGES ? edges : shortEdges(edges);
  const rows = runDot(`digraph { nodesep=0.2; ranksep=0.3; nslimit=4; mclimit=0.5; edge [arrowhead=none];
    node [shape=box, fixedsize=true, label="", height=${BOX_HEIGHT / POINTS_PER_INCH}];
    ${widths.map((width, i) => `${i} [width=${width / POINTS_PER_INCH}];`).join("")}
    ${routed.map(([tail, head]) => `${tail} -> ${head};`).join("")} }`);
  const scaled = (inches) => Math.round(inches * POINTS_PER_INCH);
  const size = rows[0].slice(2, 4).map(scaled), boxes = [], curves = new Map();
  const points = (words) => words.map(scaled).map((n, i) => (i % 2 ? size[1] - n : n));
  for (const [kind, id, ...rest] of rows) {
    if (kind === "node") boxes[id] = [...points(rest.slice(0, 2)), widths[id]];
    if (kind === "edge") curves.set(`${id},${rest[0]}`, points(rest.slice(2, 2 + 2 * rest[1])));
  }
  return { size, boxes, curves: edges.map(([tail, head]) => curves.get(`${tail},${head}`)) };
}

// Routing many long edges takes minutes. Boxes are in topological order, so the edges between
// near numbers give the shape, and the others are drawn straight.
function shortEdges(edges) {
  const span = ([tail, head]) => Math.abs(tail - head), counts = [];
  return [...edges].sort((a, b) => span(a) - span(b)).filter((edge) => {
    const count = (counts[edge[1]] = (counts[edge[1]] ?? 0) + 1);
    return count === 1 || (count <= MOST_RANKING_EDGES_INTO_A_BOX && span(edge) < 8);
  });
}
