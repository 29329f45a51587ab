"use strict";
// Building the page. A string only ever becomes a text node, so nothing from a run can be markup.

function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    const { style, ...properties } = children.shift();
    Object.assign(node, properties, { assigned: properties });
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
// What a report does not hold is not a link in it.
const link = (page, query, ...children) => (canShow(page, query) ? h("a", { href: address(page, query) }, ...children) : h("span.unlinked", ...children));
const button = (label, onclick) => h("button", { type: "button", onclick }, label);
const field = (label, control) => h("label.field", h("span", label), control);
const notes = (texts) => texts.map((text) => h("p.note", text));
const badge = (text, tone) => Object.assign(h("span", text), { className: `badge ${tone ?? ""}` });

function ago(seconds) {
  if (!seconds) return "";
  const gone = Date.now() / 1000 - seconds;
  if (gone > 86400 || MODE === "report") return new Date(seconds * 1000).toLocaleDateString();
  return gone < 90 ? "just now" : gone < 5400 ? `${Math.round(gone / 60)} min ago` : `${Math.round(gone / 3600)} h ago`;
}

// Each column is [heading, row => content, classes]. By its key a row stays itself while others come and go.
function table(columns, rows, keyOf = () => undefined) {
  const classes = (column) => (column[2] ? `.${column[2]}` : "");
  const line = (row) => h("tr", { key: keyOf(row) }, columns.map((column) => h(`td${classes(column)}`, [column[1](row)])));
  const head = h("tr", columns.map((column) => h(`th${classes(column)}`, [column[0]])));
  return h(".sheet", h("table", h("thead", head), h("tbody", rows.map(line))));
}

function choice(options, value, properties = {}) {
  const option = ([key, label]) => h("option", { key, value: key, defaultSelected: String(key) === String(value) }, label);
  return h("select", properties, options.map(option));
}

// A choice that leads to another address. It is put back, to be right when Back returns to it.
function chooser(options, value, ariaLabel, addressOf) {
  const onchange = ({ target }) => {
    location.hash = addressOf(target.value);
    target.value = value;
  };
  return choice(options, value, { ariaLabel, onchange });
}

// Each is [label, page, query, whether it is the current one].
function tabs(items) {
  const mark = ([label, page, query, current]) => canShow(page, query) && h("a", { href: address(page, query), ariaCurrent: current ? "page" : null }, label);
  return h("nav.tabs", items.map(mark));
}

// A button that gives way to `content`.
function fold(tag, label, content) {
  const onclick = ({ target }) => fill(Object.assign(target.parentNode, { unfolded: true }), content);
  return h(`${tag}.fold`, h("button.more", { type: "button", onclick }, `… ${label} …`));
}

const meter = (part, whole) => h("progress", { value: part ?? 0, max: whole || 1 });

// Long text opens on request. Its two ends stay.
function folded(text, most = 1200) {
  if (text.length <= most * 1.3) return text;
  const near = (found, usual) => (Math.abs(found - usual) < most / 4 ? found : usual);
  const [head, tail] = [most / 2, text.length - most / 2];
  const [from, to] = [near(text.lastIndexOf(" ", head), head), near(text.indexOf("\n", tail), near(text.indexOf(" ", tail), tail))];
  const rest = text.slice(from, to);
  return [text.slice(0, from), fold("span", count(rest.length, "character"), rest), text.slice(to)];
}

function filters(page, fixed, fields) {
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = address(page, { ...fixed, ...Object.fromEntries(new FormData(event.target)) });
    event.target.reset(); // to be right when Back returns to it
  };
  return MODE !== "report" && h("form.filters", { onsubmit }, fields, h("button.primary", "Filter"));
}
