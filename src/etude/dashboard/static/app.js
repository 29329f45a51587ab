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

function comeBack(own) {
  main.replaceChildren(...own.nodes);
  frame(own);
  own.focus?.focus({ preventScroll: true });
  scrollTo(0, own.scroll);
}

function forgetVisits(kept) {
  for (const [id, own] of [...visits].slice(0, Math.max(visits.size - kept, 0))) {
    dropCharts(own.nodes ?? []);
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
function refresh(own = current) {
  return (own.turn = own.turn.then(async () => {
    if (own !== current) return;
    clearTimeout(own.timer);
    let again = true;
    if (!document.hidden || !own.shown) again = await update(own);
    if (again && MODE !== "report") own.timer = setTimeout(() => refresh(own), REFRESH_MS);
  }));
}

// For when what a page shows has changed, though its data has not.
function redraw() {
  current.shown = "stale";
  return refresh();
}

async function update(own) {
  try {
    if (MODE === "service") user ??= (await api("about")).user;
    const data = await own.page.load();
    const text = JSON.stringify(data);
    if (own !== current) return false;
    if (own.failed) complain((own.failed = undefined));
    if (text !== own.shown) place(own, own.page.show(data), own.page.crumbs?.(data) ?? []);
    own.shown = text;
    return own.page.live;
  } catch (error) {
    if (own !== current) return false;
    if (error instanceof SignedOut) {
      sessionStorage.removeItem("key");
      forgetVisits(0);
      user = own.shown = undefined;
      place(own, signIn(error.message), []);
      return false;
    }
    if (!own.shown) place(own, h("p.empty", link("runs", {}, "Back to the runs")), []);
    complain((own.failed = error));
    return true;
  }
}

function place(own, content, crumbs) {
  const nodes = [content].flat(Infinity).filter(Boolean);
  if (own.placed) {
    patch(main, nodes);
  } else {
    main.replaceChildren(...nodes);
    scrollTo(0, 0);
  }
  Object.assign(own, { placed: true, crumbs });
  frame(own);
}

// What surrounds the page, and what must follow its being on screen.
function frame(own) {
  const trail = document.getElementById("crumbs");
  patch(trail, own.crumbs.map((crumb) => h("span", crumb instanceof Node ? crumb.cloneNode(true) : crumb)));
  document.title = [...[...trail.children].map((crumb) => crumb.textContent).reverse(), "Etude"].join(" · ");
  const places = user ? [link("runs", {}, "Runs"), link("jobs", {}, "Jobs"), h("span.quiet.user", user), button("Sign out", () => signInAs())] : [];
  patch(document.getElementById("places"), places);
  watchCharts(main);
  own.page.placed?.();
  main.dataset.ready = "";
  // It takes a second, and curves come next. A chart that needs it says so if it fails.
  if (main.querySelector(".spark")) setTimeout(() => loadPlotly().catch(() => {}), 200);
}

history.scrollRestoration = "manual";
addEventListener("hashchange", visit);
visit();
