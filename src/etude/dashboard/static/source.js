// Where answers come from: a viewer, a service that wants a key, or the report's own file.

const MODE = document.documentElement.dataset.mode;
const ANSWERS = MODE === "report" && JSON.parse(document.getElementById("answers").textContent);

class SignedOut extends Error {}
class Refused extends Error {} // asking again would not help

let user; // who is signed in to a service

async function request(path, query = {}, method = "GET") {
  const key = MODE === "service" && sessionStorage.getItem("key");
  if (MODE === "service" && !key) throw new SignedOut("");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(`${path}?${new URLSearchParams(present(query))}`, { method, headers }).catch(() => {
    throw new Error("The server does not answer. This page will catch up when it does.");
  });
  if (response.status === 401) throw new SignedOut("That key is wrong or revoked.");
  if (response.ok) return response;
  const detail = (await response.json().catch(() => ({}))).detail;
  throw typeof detail === "string" && response.status < 500 ? new Refused(detail) : new Error(`The request failed (${response.status}).`);
}

function reported(name, query) {
  const pairs = present(query).map(([key, value]) => [key, String(value)]);
  return ANSWERS[JSON.stringify([name, ...pairs.sort(([a], [b]) => (a < b ? -1 : 1))])];
}

async function ask(name, query = {}) {
  if (!ANSWERS) return (await request(`view/api/${name}`, query)).json();
  const answer = reported(name, query);
  if (!answer) throw new Refused("This report holds only a sample of the run, and this is not in it.");
  return answer;
}

// Whether there is an answer to the question that a page begins with.
function canShow(page, query) {
  if (!ANSWERS || ["runs", "run", "recipe", "compare"].includes(page)) return true;
  const { run, step, evaluation, line } = query;
  return Boolean(reported(page, page === "episode" ? { run, step, evaluation, line } : query));
}

// The file is named after its run and its filters.
function download(label, name, title, query) {
  const { run, ...filter } = query;
  const words = [title, name, ...present(filter).flat()].map((word) => String(word).replace(/[^\p{L}\p{N}._-]+/gu, "-").replace(/^\.+|-+$/g, "").slice(0, 60));
  const onclick = async ({ target }) => {
    target.disabled = true;
    try {
      const href = URL.createObjectURL(await (await request(`view/api/${name}.csv`, query)).blob());
      h("a", { href, download: `${words.filter(Boolean).join("-").slice(0, 200)}.csv` }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60000);
    } catch (error) {
      complain(error);
    }
    target.disabled = false;
  };
  return !ANSWERS && button(label, onclick);
}

function complain(error) {
  Object.assign(document.getElementById("trouble"), { hidden: !error, textContent: error?.message ?? "" });
}
