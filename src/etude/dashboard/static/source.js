// Where answers come from: a viewer, a service that wants a key, or the report's own file.

const MODE = document.documentElement.dataset.mode;
const ANSWERS = MODE === "report" && JSON.parse(document.getElementById("answers").textContent);

class SignedOut extends Error {}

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
  throw new Error(typeof detail === "string" ? detail : `The request failed (${response.status}).`);
}

async function ask(name, query = {}) {
  if (!ANSWERS) return (await request(`view/api/${name}`, query)).json();
  const pairs = present(query).map(([key, value]) => [key, String(value)]);
  const answer = ANSWERS[JSON.stringify([name, ...pairs.sort(([a], [b]) => (a < b ? -1 : 1))])];
  if (!answer) throw new Error("This report holds only a sample of the run, and this is not in it.");
  return answer;
}

function download(label, name, query) {
  const save = async () => {
    const href = URL.createObjectURL(await (await request(`view/api/${name}`, query)).blob());
    h("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
  };
  return !ANSWERS && button(label, () => save().catch(complain));
}

function complain(error) {
  Object.assign(document.getElementById("trouble"), { hidden: !error, textContent: error?.message ?? "" });
}
