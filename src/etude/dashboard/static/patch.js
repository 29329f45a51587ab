// Bringing what is on screen up to date with a newly built page. A node that stays is changed in
// place, so scroll, selection, focus, typed text and what has been opened all stay with it.

// A node is matched by its `key`; or else by its tag, its first class and its order among such.
function identities(nodes) {
  const seen = new Map();
  return nodes.map((node) => {
    const kind = `${node.nodeName} ${node.key ?? node.classList?.[0] ?? ""}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    return `${kind} ${seen.get(kind)}`;
  });
}

function patch(parent, wanted) {
  const [present, names] = [[...parent.childNodes], identities(wanted)];
  const old = new Map(identities(present).map((name, i) => [name, present[i]]));
  const nodes = wanted.map((node, i) => (old.has(names[i]) ? patchNode(old.get(names[i]), node) : node));
  const staying = new Set(nodes);
  for (const node of present) if (!staying.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patchNode(node, fresh) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return node;
  }
  if (node.unfolded) return node;
  // Only what the page itself has changed is set, and not what the user has.
  for (const [name, value] of Object.entries(fresh.assigned ?? {})) if (node.assigned?.[name] !== value) node[name] = value;
  node.assigned = fresh.assigned;
  if (node.spec) return node; // its content is Plotly's
  const attributes = new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()]);
  attributes.delete("open"); // the user's
  attributes.delete("src"); // it arrives later
  for (const name of attributes) {
    const value = fresh.getAttribute(name);
    if (value === null) node.removeAttribute(name);
    else if (value !== node.getAttribute(name)) node.setAttribute(name, value);
  }
  patch(node, [...fresh.childNodes]);
  return node;
}
