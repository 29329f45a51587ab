"use strict";
// Building the page. A string only ever becomes a text node, so nothing from a run can be markup.

function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    const { style, ...properties } = children.shift();
    Object.assign(node, properties);
    for (const [name, value] of Object.entries(style ?? {})) node.style.setProperty(name, value);
  }
  return fill(node, children);
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

function present(query) {
  const pairs = Array.isArray(query) ? query : Object.entries(query);
  return pairs.filter(([, value]) => value !== null && value !== undefined && value !== "");
}

const address = (page, query = {}) => `#${page}?${new URLSearchParams(present(query))}`;
const link = (page, query, ...children) => h("a", { href: address(page, query) }, ...children);
const button = (label, onclick) => h("button", { type: "button", onclick }, label);
const field = (label, control) => h("label.field", h("span", label), control);
const notes = (texts) => texts.map((text) => h("p.note", text));
const badge = (text, tone) => Object.assign(h("span", text), { className: `badge ${tone ?? ""}` });
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

function figure(value) {
  if (value === null || value === undefined) return "–";
  if (Math.abs(value) >= 1000) return Math.round(value).toLocaleString("en");
  if (value && Math.abs(value) < 0.001) return value.toExponential(1);
  return String(Number(value.toPrecision(3)));
}

const signed = (value) => (value > 0 ? "+" : "") + figure(Math.abs(value) < 1e-9 && value ? 0 : value);

function ago(seconds) {
  if (!seconds) return "";
  const gone = Date.now() / 1000 - seconds;
  if (gone > 86400 || MODE === "report") return new Date(seconds * 1000).toLocaleDateString();
  return gone < 90 ? "just now" : gone < 5400 ? `${Math.round(gone / 60)} min ago` : `${Math.round(gone / 3600)} h ago`;
}

// Each column is [heading, row => content, classes].
function table(columns, rows) {
  const classes = (column) => (column[2] ? `.${column[2]}` : "");
  const line = (row) => h("tr", columns.map((column) => h(`td${classes(column)}`, [column[1](row)])));
  const head = h("tr", columns.map((column) => h(`th${classes(column)}`, column[0])));
  return h(".sheet", h("table", h("thead", head), h("tbody", rows.map(line))));
}

function choice(options, value, properties = {}) {
  const own = options.map(([key, label]) => h("option", { value: key }, label));
  return Object.assign(h("select", own), { value: value ?? options[0][0] }, properties);
}

function tabs(items) {
  const mark = ([label, href, current]) => h("a", { href, ariaCurrent: current ? "page" : null }, label);
  return h("nav.tabs", items.map(mark));
}

const meter = (part, whole) => h("progress", { value: part ?? 0, max: whole || 1 });

// Long text opens on request. Its two ends stay.
function folded(text, most = 1200) {
  if (text.length <= most * 1.3) return text;
  const near = (found, usual) => (Math.abs(found - usual) < most / 4 ? found : usual);
  const [head, tail] = [most / 2, text.length - most / 2];
  const [from, to] = [near(text.lastIndexOf(" ", head), head), near(text.indexOf("\n", tail), near(text.indexOf(" ", tail), tail))];
  const rest = text.slice(from, to);
  const more = button(`… ${count(rest.length, "character")} …`, () => more.replaceWith(rest));
  more.className = "more";
  return [text.slice(0, from), more, text.slice(to)];
}

function filters(page, fixed, fields) {
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = address(page, { ...fixed, ...Object.fromEntries(new FormData(event.target)) });
  };
  return MODE !== "report" && h("form.filters", { onsubmit }, fields, h("button.primary", "Filter"));
}
