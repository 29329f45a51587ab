// Going from the address to a page, and keeping a live one up to date.
// A page has load(), show(data), and perhaps crumbs(data) and live.

const REFRESH_MS = 2000;
const main = document.querySelector("main");
let current;

function visit() {
  const [name, search] = location.hash.slice(1).split(/\?(.*)/s);
  const query = new URLSearchParams(search);
  const known = Object.hasOwn(PAGES, name) && (MODE === "service" || !name.startsWith("job"));
  current = { page: PAGES[known ? name : "runs"](Object.fromEntries(query), query), turn: Promise.resolve() };
  delete main.dataset.ready;
  complain();
  refresh();
}

// One at a time, so that an old answer never follows a new one.
function refresh(own = current) {
  own.turn = own.turn.then(async () => {
    if (own !== current) return;
    clearTimeout(own.timer);
    let again = true;
    if (!document.hidden || !own.shown) again = await update(own);
    if (again && MODE !== "report") own.timer = setTimeout(() => refresh(own), REFRESH_MS);
  });
}

async function update(own) {
  try {
    const data = await own.page.load();
    const text = JSON.stringify(data);
    if (own !== current) return false;
    if (own.failed) complain((own.failed = undefined));
    if (!own.shown) dropCharts();
    if (text !== own.shown) place(own, own.page.show(data), own.page.crumbs?.(data) ?? []);
    own.shown = text;
    return own.page.live;
  } catch (error) {
    if (own !== current) return false;
    if (error instanceof SignedOut) {
      sessionStorage.removeItem("key");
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
  if (nodes.length !== main.children.length || nodes.some((node, i) => node !== main.children[i])) fill(main, nodes);
  if (!own.shown && !own.failed) scrollTo(0, 0);
  const trail = fill(document.getElementById("crumbs"), crumbs.map((crumb) => h("span", crumb)));
  document.title = [...[...trail.children].map((crumb) => crumb.textContent).reverse(), "Etude"].join(" · ");
  const signOut = () => visit(sessionStorage.removeItem("key"));
  const signedIn = MODE === "service" && sessionStorage.getItem("key");
  fill(document.getElementById("places"), signedIn && [link("runs", {}, "Runs"), link("jobs", {}, "Jobs"), button("Sign out", signOut)]);
  main.dataset.ready = "";
  if (main.querySelector(".spark")) setTimeout(loadPlotly, 200); // it takes a second, and curves come next
}

addEventListener("hashchange", visit);
visit();
