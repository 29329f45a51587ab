// The service: signing in, the queue, and a job's log.

const api = async (path, query, method) => (await request(`api/${path}`, query, method)).json();
const VERBS = { queued: ["pause", "cancel"], running: ["pause", "cancel"], paused: ["resume", "cancel"], failed: ["resume"], cancelled: ["resume"] };
const LOG_CHARACTERS = 200000;

function signIn(message) {
  const key = h("input.long", { type: "password", name: "key", required: true, autocomplete: "current-password", pattern: "\\s*[!-~]+\\s*" });
  const onsubmit = (event) => {
    event.preventDefault();
    signInAs(event.target.elements.key.value.trim());
  };
  return h("form.card.gate", { onsubmit }, h("h1", "Sign in"), h("p.quiet", "With the key that an admin gave you. It is kept until this tab closes."),
    field("Key", key), message && h("p.down", { role: "alert" }, message), h("button.primary", "Sign in"));
}

// Each verb keeps its place, so that another never appears under the pointer. Rows may still move,
// so the second click of a double click does nothing.
function jobButtons(job) {
  const verbButton = (verb) => {
    const onclick = async ({ target, detail }) => {
      if (detail > 1 || target.busy) return;
      target.busy = true;
      await api(`jobs/${job.id}/${verb}`, {}, "POST").then(() => refresh(), complain);
      target.busy = false;
    };
    const offered = (VERBS[job.state] ?? []).includes(verb);
    return h(offered ? "button" : "button.absent", { key: verb, type: "button", onclick, disabled: !offered }, verb[0].toUpperCase() + verb.slice(1));
  };
  return h(".actions", ["pause", "resume", "cancel"].map(verbButton));
}

// Its last evaluation, once it has finished.
function jobScore({ result, kind }) {
  const measure = MEASURES.find(({ key, beside }) => isKnown(result?.[key]) && (!beside || beside in result));
  if (!measure) return null;
  const score = { ...result, value: result[measure.key], interval: result[measure.ends] };
  return h(".score", `${kind === "infer" ? "Mean" : "Evaluation"} ${measure.key}: `, scoreText(score));
}

const holds = (job) => [count(job.cpus, "CPU"), `${figure(job.memory_gb)} GB`, job.gpus && count(job.gpus, "GPU")].filter(Boolean).join(", ");

PAGES.jobs = ({ offset = 0, state }) => ({
  live: true,
  load: () => Promise.all([api("about"), api("jobs", { limit: 101, offset, state })]),
  crumbs: () => ["Jobs"],
  show: ([about, jobs]) => {
    const gauge = ([key, label]) => about.capacity[key] > 0 && h(".card.gauge", h("span.quiet", label),
      h("strong", `${figure(about.held[key])} of ${figure(about.capacity[key])}`), meter(about.held[key], about.capacity[key]));
    return [
      h("h1", "Jobs"),
      h(".gauges", Object.entries({ cpus: "CPUs in use", memory_gb: "Memory in use, GB", gpus: "GPUs in use" }).map(gauge)),
      tabs(["", "running", "queued", "failed"].map((name) => [name ? name[0].toUpperCase() + name.slice(1) : "All", "jobs", { state: name }, name === (state ?? "")])),
      !jobs.length ? h("p.empty", "There is no such job. `etude submit RECIPE` sends one.") : table([
        ["Job", (job) => [link("job", { id: job.id }, job.name || job.id), h(".quiet.small", `${job.id} · ${job.kind} · ${job.user}`)]],
        ["State", (job) => [stateBadge(job.state), h(".quiet.small.text", job.reason), h(".small", jobScore(job))]],
        ["Step", (job) => job.steps && [`${figure(job.step)} / ${figure(job.steps)}`, meter(job.step, job.steps)], "roomy"],
        ["Needs", holds, "roomy.quiet"],
        ["", jobButtons, "tight"],
      ], jobs.slice(0, 100), (job) => job.id),
      jobs.length > 100 && h(".actions", link("jobs", { state, offset: Number(offset) + 100 }, "Older jobs →")),
    ];
  },
});

PAGES.job = ({ id }) => {
  const [decoder, path] = [new TextDecoder(), `jobs/${encodeURIComponent(id)}`];
  const pieces = []; // each stays a node of its own, so that a selection in it outlasts new lines
  let [offset, following, hasRun] = [0, true, false];
  const onscroll = ({ target }) => (following = target.scrollTop + target.clientHeight >= target.scrollHeight - 20);
  return {
    live: true,
    async load() {
      const job = await api(path);
      for (let bytes; (bytes = await (await request(`api/${path}/logs`, { offset })).arrayBuffer()).byteLength; ) {
        pieces.push({ key: offset, text: decoder.decode(bytes, { stream: true }).slice(-LOG_CHARACTERS) });
        offset += bytes.byteLength;
        while (pieces.length > 1 && offset - pieces[1].key > LOG_CHARACTERS) pieces.shift();
      }
      hasRun ||= job.starts > 0 && job.kind !== "infer" && (await ask("home", { run: job.id })).runs.length > 0;
      return { job, offset, hasRun };
    },
    crumbs: ({ job }) => [link("jobs", {}, "Jobs"), job.id],
    show: ({ job }) => [
      h(".top", h("h1", job.name || job.id, stateBadge(job.state)), jobButtons(job)),
      h("p.quiet", [job.kind, job.user, holds(job), `started ${count(job.starts, "time")}`].join("  ·  ")),
      job.state === "failed" ? h(".warning.bad", h("strong", "It failed. "), h("span.text", job.reason)) : notes(job.reason ? [job.reason] : []),
      h("p.standing", jobScore(job), hasRun && link("run", { run: job.id }, job.steps ? "Its curves and episodes →" : "Its figures and episodes →")),
      h("pre.card.log", { onscroll }, offset ? pieces.map(({ key, text }) => h("span", { key }, text)) : "Its log is empty."),
    ],
    placed() {
      const log = main.querySelector(".log");
      if (log && following && getSelection().isCollapsed) log.scrollTop = log.scrollHeight;
    },
  };
};
