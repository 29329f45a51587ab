// The service: signing in, the queue, and a job's log.

const api = async (path, query, method) => (await request(`api/${path}`, query, method)).json();
const VERBS = { queued: ["pause", "cancel"], running: ["pause", "cancel"], paused: ["resume", "cancel"], failed: ["resume"], cancelled: ["resume"] };
const LOG_CHARACTERS = 200000;

function signIn(said) {
  const key = h("input.long", { type: "password", name: "key", required: true, autocomplete: "current-password", pattern: "\\s*[!-~]+\\s*" });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("key", key.value.trim());
    visit();
  };
  return h("form.card.gate", { onsubmit }, h("h1", "Sign in"), h("p.quiet", "With the key that an admin gave you. It is kept until this tab closes."),
    field("Key", key), said && h("p.down", { role: "alert" }, said), h("button.primary", "Sign in"));
}

function jobButtons(job) {
  const act = (verb) => api(`jobs/${job.id}/${verb}`, {}, "POST").then(() => refresh(), complain);
  return h(".actions", (VERBS[job.state] ?? []).map((verb) => button(verb[0].toUpperCase() + verb.slice(1), () => act(verb))));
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
      tabs(["", "running", "queued", "failed"].map((own) => [own ? own[0].toUpperCase() + own.slice(1) : "All", address("jobs", { state: own }), own === (state ?? "")])),
      !jobs.length ? h("p.empty", "There is no such job. `etude submit RECIPE` sends one.") : table([
        ["Job", (job) => [link("job", { id: job.id }, job.name || job.id), h(".quiet.small", `${job.id} · ${job.kind} · ${job.user}`)]],
        ["State", (job) => [stateBadge(job.state), h(".quiet.small.text", job.reason)]],
        ["Step", (job) => job.steps && [`${figure(job.step)} / ${figure(job.steps)}`, meter(job.step, job.steps)], "roomy"],
        ["Needs", holds, "roomy.quiet"],
        ["", jobButtons, "tight"],
      ], jobs.slice(0, 100)),
      jobs.length > 100 && h(".actions", link("jobs", { state, offset: Number(offset) + 100 }, "Older jobs →")),
    ];
  },
});

PAGES.job = ({ id }) => {
  const [top, log, decoder, path] = [h(""), h("pre.card.log"), new TextDecoder(), `jobs/${encodeURIComponent(id)}`];
  let [offset, text] = [0, ""];
  return {
    live: true,
    async load() {
      const job = await api(path);
      for (let bytes; (bytes = await (await request(`api/${path}/logs`, { offset })).arrayBuffer()).byteLength; ) {
        offset += bytes.byteLength;
        text = (text + decoder.decode(bytes, { stream: true })).slice(-LOG_CHARACTERS);
      }
      return { job, text };
    },
    crumbs: ({ job }) => [link("jobs", {}, "Jobs"), job.id],
    show: ({ job }) => {
      fill(top, h(".top", h("h1", job.name || job.id, stateBadge(job.state)), jobButtons(job)),
        h("p.quiet", [job.kind, job.user, holds(job), `started ${count(job.starts, "time")}`].join("  ·  ")),
        notes(job.reason ? [job.reason] : []), job.steps && job.starts > 0 && h("p", link("run", { run: job.id }, "Its curves and episodes →")));
      const following = log.scrollTop + log.clientHeight >= log.scrollHeight - 20;
      log.textContent = text || "Its log is empty.";
      if (following) requestAnimationFrame(() => (log.scrollTop = log.scrollHeight));
      return [top, log];
    },
  };
};
