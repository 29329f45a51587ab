// Curves, by Plotly. It reads markup in any text that it is given, so a name is escaped first.

const PALETTE = 8; // the colours that style.css has
const RETRY_MS = 2000;
const dark = matchMedia("(prefers-color-scheme: dark)");
let plotly;

function loadPlotly() {
  plotly ??= new Promise((onload, reject) => {
    if (window.Plotly) return onload();
    const onerror = ({ target }) => {
      target.remove();
      plotly = undefined;
      reject(new Error("The chart library did not load."));
    };
    document.head.append(h("script", { src: "view/plotly.js", onload, onerror }));
  });
  return plotly;
}

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const escaped = (text) => text.replace(/[&<>%$]/g, (sign) => `&#${sign.charCodeAt(0)};`);

// Past the palette, hues go round by the golden angle, which never repeats, in two shades.
function hueColour(index) {
  if (index < PALETTE) return colour(`c${index}`);
  const [angle, light] = [(index * 137.508) % 360, (dark.matches ? [0.8, 0.48] : [0.28, 0.62])[index % 2]];
  const channel = (n) => {
    const k = (n + angle / 30) % 12;
    const level = light - 0.7 * Math.min(light, 1 - light) * Math.max(-1, Math.min(k - 3, 9 - k, 1));
    return Math.round(255 * level).toString(16).padStart(2, "0");
  };
  return `#${channel(0)}${channel(8)}${channel(4)}`;
}

// A series is {name, label, hue, x, y}, and perhaps low and high, dots, dashed, or stacked.
// Its name shows on hover, and its label in the legend.
function traces(series, share) {
  const digits = Math.max(4, digitsFor(series.flatMap((one) => one.y)));
  return series.flatMap((one) => {
    const drawn = one.y.flatMap((y, i) => (y === null ? [] : [i]));
    const [x, y] = [one.x, one.y].map((values) => drawn.map((i) => values[i]));
    const color = hueColour(one.hue);
    const line = { color, width: one.faint ? 1.2 : 1.8, dash: one.dashed ? "dot" : "solid" };
    const main = { x, y, line, mode: x.length < 2 || (one.dots && x.length < 60) ? "lines+markers" : "lines" };
    const bounded = drawn.filter((i) => isKnown(one.low?.[i]));
    const hoverText = (i) => [
      one.name && `${escaped(one.name)}: `,
      share ? `${figure(100 * one.y[i], digits)}%` : figure(one.y[i], digits),
      isKnown(one.low?.[i]) ? ` (${range([one.low[i], one.high[i]], digits)})` : "",
    ].join("");
    Object.assign(main, { marker: { size: 6 }, hovertext: drawn.map(hoverText), hovertemplate: "%{hovertext}<extra></extra>", opacity: one.faint ? 0.6 : 1 });
    if (one.stacked) Object.assign(main, { stackgroup: "all", stackgaps: "interpolate", fillcolor: `${color}99`, line: { ...line, width: 0.5 } });
    const edge = (ends) => ({ x: bounded.map((i) => one.x[i]), y: bounded.map((i) => ends[i]), mode: "lines", line: { width: 0 }, hoverinfo: "skip" });
    if (bounded.length === 1) {
      main.error_y = { array: drawn.map((i) => one.high[i] - one.y[i]), arrayminus: drawn.map((i) => one.y[i] - one.low[i]), color };
    }
    return bounded.length > 1 ? [edge(one.low), { ...edge(one.high), fill: "tonexty", fillcolor: `${color}26` }, main] : [main];
  });
}

async function plot(node) {
  try {
    await loadPlotly();
  } catch (error) {
    node.dataset.trouble = `${error.message} Trying again.`;
    clearTimeout(node.retry);
    node.retry = setTimeout(() => node.seen && plot(node), RETRY_MS);
    return;
  }
  delete node.dataset.trouble;
  const wanted = JSON.stringify([node.spec, dark.matches, node.clientWidth]);
  if (!node.isConnected || node.drawn === wanted) return;
  node.drawn = wanted;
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
    yaxis: { ...axis, exponentformat: "SI", ...(node.spec.share && { tickformat: ".6~%" }), ...(node.spec.zero && { rangemode: "tozero" }) },
  };
  await Plotly.react(node, traces(node.spec.series, node.spec.share), layout, { displayModeBar: false, responsive: true });
}

// Only what is in sight is drawn.
const inSight = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) if ((target.seen = isIntersecting)) plot(target);
}, { rootMargin: "100px" });

function legend(series) {
  const swatch = (one) => h(one.dashed ? "i.dashed" : "i", { style: { color: one.hue < PALETTE ? `var(--c${one.hue})` : hueColour(one.hue) } });
  return h(".legend", series.map((one) => one.label && h("span", swatch(one), one.label)));
}

function charts(specs) {
  const card = (spec) => h(spec.wide ? "section.card.wide" : "section.card", { key: spec.title },
    h(".top", h("h3", spec.title), legend(spec.series)), h(".plot", { spec }));
  return h(".grid", specs.filter((spec) => spec.series.length).map(card));
}

function watchCharts(root) {
  for (const node of root.querySelectorAll(".plot")) node.seen ? plot(node) : inSight.observe(node);
}

function dropCharts(roots) {
  for (const node of roots.flatMap((root) => [...root.querySelectorAll(".plot")])) {
    inSight.unobserve(node);
    if (node.drawn) Plotly.purge(node);
  }
}

dark.addEventListener("change", () => redraw());

// Of [x, y] pairs.
function sparkline(pairs) {
  const [low, high] = [Math.min, Math.max].map((pick) => pick(...pairs.map(([, y]) => y)));
  const points = pairs.map(([x, y]) => `${(96 * x) / (pairs.at(-1)[0] || 1)},${22 - (20 * (y - low)) / (high - low || 1)}`);
  const [svg, line] = ["svg", "polyline"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 96 24");
  svg.classList.add("spark");
  line.setAttribute("points", points.join(" "));
  return fill(svg, line);
}
