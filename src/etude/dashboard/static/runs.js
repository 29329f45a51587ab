// The list of runs, one run, and several overlaid.

const TONES = { running: "live", finished: "good", failed: "bad", damaged: "bad", interrupted: "warn" };
const stateBadge = (state) => badge(state, Object.hasOwn(TONES, state) ? TONES[state] : "");
const PAGES = {};

// A chart's title, its options, and the keys that it shows with their labels.
const CURVES = [
  ["Entropy", {}, { entropy: "" }],
  ["KL", { zero: true }, { kl: "", update_kl: "of one update", teacher_kl: "from the teacher", drift: "drift of stale tokens" }],
  ["Reply length, in tokens", { zero: true }, { reply_tokens: "" }],
  ["Episode length", { zero: true }, { length: "" }],
  ["Groups with no signal", { share: true, zero: true }, { no_signal: "" }],
  ["Seconds a step", { stacked: true }, { env_seconds: "environment", "time/sampling": "sampling", "time/learning": "learning" }, "seconds"],
  ["Tokens a step", { stacked: true }, { tokens_computed: "computed", tokens_saved: "saved by the tree", tokens_skipped: "no signal" }, "tokens_saved"],
  ["Staleness, in steps", { zero: true }, { staleness: "mean", staleness_max: "most" }, "staleness"],
  ["Truncated and unscored", { share: true, zero: true }, { "share/truncated": "truncated", "share/unscored": "unscored" }],
  ["Sampler against learner", { zero: true }, { logprob_gap: "" }],
  ["Gradient norm", { zero: true }, { grad_norm: "" }],
];

function chartsOf(runs) {
  const several = runs.length > 1;
  const keysOf = (log) => [...new Set(runs.flatMap((run) => Object.keys(run[log])))];
  const used = new Set(["step", "share/truncated", "share/unscored", "truncated", "unscored"]);
  const lines = (labels, options = {}, log = "metrics") => runs.flatMap((run, r) => {
    const policies = Object.keys(run.recipe).flatMap((key) => key.match(/^policies\.([^.]+)\./)?.[1] ?? []);
    const keys = Object.keys(labels).flatMap((key) => ["", ...new Set(key === "reward" ? [] : policies)].map((own) => [own ? `${key}/${own}` : key, [labels[key], own].join(" ").trim()]));
    return keys.filter(([key]) => Object.hasOwn(run[log], key)).map(([key, label], k) => {
      if (log === "metrics") used.add(key);
      const look = several ? { hue: hue(r), dashed: k > 0, label: r ? "" : label } : { hue: hue(k), stacked: options.stacked, label };
      return { x: run[log].step, y: run[log][key], ...look };
    });
  });
  const headline = [...new Set(runs.map((run) => run.measure))].flatMap((measure) => {
    const title = { reward: "Reward", loss: "Loss", teacher_kl: "KL from the teacher" }[measure];
    const ends = `${measure}_interval`;
    const trained = lines({ [measure]: "" }).map((one) => (several ? one : { ...one, label: one.label || "training" }));
    const scored = runs.flatMap(({ evals }, r) => !evals[measure] ? [] : [{
      x: evals.step, y: evals[measure], low: evals[`${ends}/low`], high: evals[`${ends}/high`], dots: true,
      hue: hue(several ? r : 1), label: several ? "" : "evaluation, with its 95% interval",
    }]);
    if (several) return [{ title: `${title} in training`, series: trained, wide: true }, { title: `${title} in evaluation`, series: scored, wide: true }];
    return [{ title, series: [...trained.map((one) => ({ ...one, faint: scored.length > 0 })), ...scored], wide: true }];
  });
  const usual = CURVES.map(([title, options, labels, alone]) => {
    const shown = several && alone ? { [alone]: labels[alone] ?? "" } : labels;
    return { title, ...options, series: lines(shown, options) };
  });
  const own = keysOf("metrics").filter((key) => /^(env|reward)\//.test(key) || /^parts\/.*\/reward$/.test(key));
  const first = [...headline, ...usual, ...own.map((key) => ({ title: key, series: lines({ [key]: "" }) }))];
  const rest = keysOf("metrics").filter((key) => !used.has(key) && !key.startsWith("time/"));
  const scored = keysOf("evals").filter((key) => !/^(step|seconds)$|interval/.test(key));
  return [first, [
    ...rest.map((key) => ({ title: key, series: lines({ [key]: "" }) })),
    ...scored.map((key) => ({ title: `evaluation: ${key}`, series: lines({ [key]: "" }, {}, "evals") })),
  ]];
}

function warnings(run, named) {
  const sign = (one) => h(".warning", h("strong", named && `${run.title}: `, one.seen), h("p", one.advice));
  const prefix = (text) => (named ? `${run.title}: ${text}` : text);
  return [run.error && h(".warning.bad", h("strong", prefix(run.error))), run.health.map(sign), notes(run.notes.map(prefix))];
}

const runTabs = (run, current, control) => tabs([
  ["Curves", address("run", { run }), current === "run"],
  ...(control ? [] : [["Episodes", address("episodes", { run }), current === "episodes"]]),
  ["Recipe", address("recipe", { run }), current === "recipe"],
]);

function runHeading(run, current) {
  const best = run.best && `best ${run.measure} ${figure(run.best.value)} at step ${figure(run.best.step)}`;
  const step = `step ${figure(run.step)}${run.steps ? ` of ${figure(run.steps)}` : ""}`;
  const healthy = !run.health.length && run.step >= 5 && "no health warnings";
  return [
    h("h1", run.title, stateBadge(run.state)),
    h("p.quiet", [run.environment, run.model, step, best, healthy].filter(Boolean).join("  ·  ")),
    runTabs(run.run, current, run.control),
  ];
}

function curves(heading) {
  const [top, first, rest, foot] = [h(""), h(".grid"), h(".grid"), h(".actions")];
  const body = [top, first, h("details", h("summary", "Every other metric"), rest), foot];
  return (runs) => {
    fill(top, heading(runs), runs.map((run) => warnings(run, runs.length > 1)));
    chartsOf(runs).forEach((specs, i) => showCharts([first, rest][i], specs));
    const stride = Math.max(...runs.map((run) => run.thinned));
    fill(foot, runs.length === 1 && download("Metrics as CSV", "metrics.csv", { run: runs[0].run }), h("span.quiet",
      !runs.some((run) => run.step) ? "No step has been made yet." : stride > 1 ? `A point is the mean of up to ${stride} steps.` : ""));
    return body;
  };
}

PAGES.runs = () => {
  const chosen = new Set();
  const compare = button("Compare", () => (location.hash = address("compare", [...chosen].map((run) => ["run", run]))));
  const tick = (run) => h("input", {
    type: "checkbox", checked: chosen.has(run.run), ariaLabel: `Compare ${run.title}`,
    onchange: (event) => { event.target.checked ? chosen.add(run.run) : chosen.delete(run.run); compare.disabled = chosen.size < 2; },
  });
  compare.disabled = true;
  const flags = (run) => [
    run.health.length > 0 && badge(count(run.health.length, "warning"), "warn"),
    run.notes.length > 0 && badge(count(run.notes.length, "note")),
  ];
  const columns = [
    ["", tick, "tight"],
    ["Run", (run) => [link("run", { run: run.run }, run.title), h(".quiet.small", [run.environment, run.model].filter(Boolean).join(" · "))]],
    ["State", (run) => [stateBadge(run.state), flags(run)]],
    ["Step", (run) => [`${figure(run.step)} / ${figure(run.steps)}`, meter(run.step, run.steps)], "roomy"],
    ["Training", (run) => sparkline(run.spark), "roomy"],
    ["Best", (run) => run.best && [figure(run.best.value), h(".quiet.small", `${run.best.evaluated ? "evaluation" : "training"}${run.measure === "reward" ? "" : ` ${run.measure}`}`)], "number"],
    ["Updated", (run) => ago(run.updated), "roomy.number.quiet"],
  ];
  return {
    live: true,
    load: () => ask("home"),
    show: (home) => [
      h(".top", h("h1", "Runs"), home.runs.length > 1 && compare),
      notes(home.notes),
      home.runs.length ? table(columns, home.runs) : h("p.empty", `There is no run in ${home.title} yet. One shows here as soon as it starts.`),
      home.libraries.length > 0 && [h("h2", "Skill libraries"), table([["Library", (name) => link("library", { name }, name)]], home.libraries)],
    ],
  };
};

PAGES.run = ({ run }) => ({
  live: true,
  load: async () => [await ask("run", { run })],
  crumbs: ([one]) => [one.title],
  show: curves(([one]) => runHeading(one, "run")),
});

PAGES.recipe = ({ run }) => ({
  load: () => ask("run", { run }),
  crumbs: (one) => [link("run", { run }, one.title), "Recipe"],
  show: (one) => {
    const rows = [...Object.entries(one.recipe), ...Object.entries(one.versions ?? {}).map(([name, version]) => [`version of ${name}`, String(version)])];
    return [runHeading(one, "recipe"), notes(one.notes), table([["Setting", ([key]) => key, "mono"], ["Value", ([, value]) => value, "mono.text"]], rows)];
  },
});

PAGES.compare = (_, query) => ({
  live: true,
  load: () => Promise.all(query.getAll("run").map((run) => ask("run", { run }))),
  crumbs: () => ["Compare"],
  show: curves((runs) => {
    const keys = [...new Set(runs.flatMap((run) => Object.keys(run.recipe)))];
    const differing = keys.filter((key) => new Set(runs.map((run) => run.recipe[key])).size > 1);
    const columns = runs.map((run, r) => [legend([{ label: link("run", { run: run.run }, run.title), hue: hue(r) }]), (key) => run.recipe[key] ?? "–", "mono.text"]);
    return [h("h1", `${runs.length} runs`), h("p.quiet", differing.length ? "Their recipes differ in:" : "Their recipes are the same."), h(".differences", table([["Setting", (key) => key, "mono"], ...columns], differing))];
  }),
});
