// Curves, by Plotly. It reads markup in any text that it is given, so it is given only numbers.

let plotly;

function loadPlotly() {
  plotly ??= window.Plotly ?? new Promise((onload, onerror) => {
    document.head.append(h("script", { src: "view/plotly.js", onload, onerror }));
  });
  return plotly;
}

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const hue = (index) => `c${index % 8}`;

// A series is {label, hue, x, y}, and perhaps low and high, dots, dashed, or stacked.
function traces(series) {
  return series.flatMap((one) => {
    const kept = one.y.flatMap((y, i) => (y === null ? [] : [i]));
    const [x, y] = [one.x, one.y].map((values) => kept.map((i) => values[i]));
    const color = colour(one.hue);
    const line = { color, width: one.faint ? 1.2 : 1.8, dash: one.dashed ? "dot" : "solid" };
    const main = { x, y, line, mode: x.length < 2 || (one.dots && x.length < 60) ? "lines+markers" : "lines" };
    Object.assign(main, { marker: { size: 6 }, hovertemplate: "%{y:.4~g}<extra></extra>", opacity: one.faint ? 0.6 : 1 });
    if (one.stacked) Object.assign(main, { stackgroup: "all", fillcolor: `${color}99`, line: { ...line, width: 0.5 } });
    const bounded = kept.filter((i) => (one.low?.[i] ?? null) !== null);
    const edge = (ends) => ({ x: bounded.map((i) => one.x[i]), y: bounded.map((i) => ends[i]), mode: "lines", line: { width: 0 }, hoverinfo: "skip" });
    if (bounded.length === 1) {
      main.error_y = { array: kept.map((i) => one.high[i] - one.y[i]), arrayminus: kept.map((i) => one.y[i] - one.low[i]), color };
    }
    return bounded.length > 1 ? [edge(one.low), { ...edge(one.high), fill: "tonexty", fillcolor: `${color}26` }, main] : [main];
  });
}

async function plot(node) {
  await loadPlotly();
  if (!node.isConnected || !node.stale) return;
  node.stale = false;
  const axis = { gridcolor: colour("line"), zeroline: false, automargin: true, nticks: 6, ticklabelstandoff: 4 };
  const short = node.spec.series.every((one) => one.x.at(-1) <= 6);
  const layout = {
    margin: { l: 36, r: 10, t: 6, b: 24 },
    font: { family: "system-ui, sans-serif", size: 11, color: colour("quiet") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { color: colour("ink") } },
    showlegend: false,
    uirevision: true,
    xaxis: { ...axis, showgrid: false, ...(short && { dtick: 1 }) },
    yaxis: { ...axis, exponentformat: "SI", ...(node.spec.share && { tickformat: ".0%" }), ...(node.spec.zero && { rangemode: "tozero" }) },
  };
  await Plotly.react(node, traces(node.spec.series), layout, { displayModeBar: false, responsive: true });
}

// Only what is in sight is drawn.
const inSight = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) if ((target.seen = isIntersecting)) plot(target);
}, { rootMargin: "100px" });

function legend(series) {
  const swatch = (one) => h(one.dashed ? "i.dashed" : "i", { style: { color: `var(--${one.hue})` } });
  return h(".legend", series.map((one) => one.label && h("span", swatch(one), one.label)));
}

// Shows charts in `grid`. One that is already there keeps its node, and so its zoom.
function showCharts(grid, specs) {
  const old = new Map([...grid.children].map((card) => [card.key, card]));
  const cards = specs.filter((spec) => spec.series.length).map((spec) => {
    const card = old.get(spec.title) ?? Object.assign(h(spec.wide ? "section.card.wide" : "section.card", h(".top"), h(".plot")), { key: spec.title });
    const [top, node] = card.children;
    fill(top, h("h3", spec.title), legend(spec.series));
    Object.assign(node, { spec, stale: true });
    old.has(spec.title) ? node.seen && plot(node) : inSight.observe(node);
    return card;
  });
  if (cards.length !== old.size || cards.some((card, i) => card !== grid.children[i])) fill(grid, cards);
  return grid;
}

function dropCharts() {
  inSight.disconnect();
  for (const node of document.querySelectorAll(".js-plotly-plot")) Plotly.purge(node);
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  for (const node of document.querySelectorAll(".plot")) if ((node.stale = true) && node.seen) plot(node);
});

function sparkline(values) {
  const known = values.flatMap((y, x) => (y === null ? [] : [[x, y]]));
  const [low, high] = [Math.min, Math.max].map((pick) => pick(...known.map(([, y]) => y)));
  const points = known.map(([x, y]) => `${(96 * x) / (values.length - 1 || 1)},${22 - (20 * (y - low)) / (high - low || 1)}`);
  const [svg, line] = ["svg", "polyline"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 96 24");
  svg.classList.add("spark");
  line.setAttribute("points", points.join(" "));
  return fill(svg, line);
}
