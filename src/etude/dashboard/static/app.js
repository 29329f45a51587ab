// Going from the address to a page, and keeping a live one up to date.
// A page has load(), show(data), and perhaps crumbs(data), placed() and live.

const REFRESH_MS = 2000;
const KEPT_VISITS = 12;
const main = document.querySelector("main");
const visits = new Map(); // the pages that Back and Forward lead to, as they were left
let current;

function visit() {
  if (current?.placed) Object.assign(current, { nodes: [...main.childNodes], scroll: scrollY, focus: document.activeElement });
  if (!history.state?.id) history.replaceState({ id: Math.random() }, "");
  const id = `${history.state.id} ${location.hash}`;
  current = visits.get(id) ?? { page: pageAt(location.hash), turn: Promise.resolve() };
  visits.delete(id);
  visits.set(id, current);
  forgetVisits(KEPT_VISITS);
  delete main.dataset.ready;
  complain();
  if (current.shown && current.nodes) comeBack(current);
  else current.placed = current.shown = undefined;
  refresh();
}

function pageAt(hash) {
  const [name, search] = hash.slice(1).split(/\?(.*)/s);
  const query = new URLSearchParams(search);
  const known = Object.hasOwn(PAGES, name) && (MODE === "service" || !name.startsWith("job"));
  return PAGES[known ? name : "runs"](Object.fromEntries(query), query);
}

function comeBack(entry) {
  main.replaceChildren(...entry.nodes);
  frame(entry);
  entry.focus?.focus({ preventScroll: true });
  scrollTo(0, entry.scroll);
}

function forgetVisits(count) {
  for (const [id, entry] of [...visits].slice(0, Math.max(visits.size - count, 0))) {
    dropCharts(entry.nodes ?? []);
    visits.delete(id);
  }
}

// Nothing that one key was shown stays for the next.
function signInAs(key) {
  key ? sessionStorage.setItem("key", key) : sessionStorage.removeItem("key");
  forgetVisits(0);
  user = undefined;
  visit();
}

// One at a time, so that an old answer never follows a new one.
function refresh(entry = current) {
  return (entry.turn = entry.turn.then(async () => {
    if (entry !== current) return;
    clearTimeout(entry.timer);
    let again = true;
    if (!document.hidden || !entry.shown) again = await update(entry);
    if (again && MODE !== "report") entry.timer = setTimeout(() => refresh(entry), REFRESH_MS);
  }));
}

// For when what a page shows has changed, though its data has not.
function redraw() {
  current.shown = "stale";
  return refresh();
}

async function update(entry) {
  try {
    if (MODE === "service") user ??= (await api("about")).user;
    const data = await entry.page.load();
    const text = JSON.stringify(data);
    if (entry !== current) return false;
    if (entry.failed) complain((entry.failed = undefined));
    if (text !== entry.shown) place(entry, entry.page.show(data), entry.page.crumbs?.(data) ?? []);
    entry.shown = text;
    return entry.page.live;
  } catch (error) {
    if (entry !== current) return false;
    if (error instanceof SignedOut) {
      sessionStorage.removeItem("key");
      forgetVisits(0);
      user = entry.shown = undefined;
      place(entry, signIn(error.message), []);
      return false;
    }
    if (!entry.shown) place(entry, h("p.empty", link("runs", {}, "Back to the runs")), []);
    complain((entry.failed = error));
    return true;
  }
}

function place(entry, content, crumbs) {
  const nodes = [content].flat(Infinity).filter(Boolean);
  if (entry.placed) {
    patch(main, nodes);
  } else {
    main.replaceChildren(...nodes);
    scrollTo(0, 0);
  }
  Object.assign(entry, { placed: true, crumbs });
  frame(entry);
}

// What surrounds the page, and what must follow its being on screen.
function frame(entry) {
  const trail = document.getElementById("crumbs");
  patch(trail, entry.crumbs.map((crumb) => h("span", crumb instanceof Node ? crumb.cloneNode(true) : crumb)));
  document.title = [...[...trail.children].map((crumb) => crumb.textContent).reverse(), "Etude"].join(" · ");
  const places = user ? [link("runs", {}, "Runs"), link("jobs", {}, "Jobs"), h("span.quiet.user", user), button("Sign out", () => signInAs())] : [];
  patch(document.getElementById("places"), places);
  watchCharts(main);
  entry.page.placed?.();
  main.dataset.ready = "";
  // It takes a second, and curves come next. A chart that needs it says so if it fails.
  if (main.querySelector(".spark")) setTimeout(() => loadPlotly().catch(() => {}), 200);
}

history.scrollRestoration = "manual";
addEventListener("hashchange", visit);
visit();
