// The list of runs, and one run.

const TONES = { running: "live", finished: "good", failed: "bad", damaged: "bad", interrupted: "warn" };
const stateBadge = (state) => badge(state, Object.hasOwn(TONES, state) ? TONES[state] : "");
const PAGES = {};

// A chart's title, its options, and the keys that it shows with their labels.
const CURVES = [
  ["Preferences that the model agrees with", { share: true }, { accuracy: "" }],
  ["The model's reward of a reply", {}, { chosen_reward: "chosen", rejected_reward: "rejected" }],
  ["Entropy", {}, { entropy: "" }],
  ["KL", { zero: true }, { kl: "", update_kl: "of one update", teacher_kl: "from the teacher", drift: "drift of stale tokens", baseline_kl: "KTO's baseline" }],
  ["Reply length, in tokens", { zero: true }, { reply_tokens: "" }],
  ["Episode length", { zero: true }, { length: "" }],
  ["Groups with no signal", { share: true, zero: true }, { no_signal: "all", stuck: "that fail alike" }],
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
    const keys = Object.keys(labels).flatMap((key) => ["", ...new Set(key === "reward" ? [] : policies)].map((policy) => [policy ? `${key}/${policy}` : key, [labels[key], policy].join(" ").trim()]));
    return keys.filter(([key]) => Object.hasOwn(run[log], key)).map(([key, label], k) => {
      if (log === "metrics") used.add(key);
      const look = several ? { hue: r, dashed: k > 0, label: r ? "" : label } : { hue: k, stacked: options.stacked, label };
      const name = [several && run.title, label].filter(Boolean).join(", ");
      const isThinned = log === "metrics" && Object.hasOwn(run.metric_steps, key);
      return { x: isThinned ? run.metric_steps[key] : run[log].step, y: run[log][key], name, ...look };
    });
  });
  const headlines = new Map(runs.flatMap((run) => run.headlines.map((one) => [one.key, one])));
  const headline = [...headlines.values()].flatMap(({ key: measure, title, ends }) => {
    const trained = lines({ [measure]: "" }).map((one) => (several ? one : { ...one, label: one.label || "training", name: one.name || "training" }));
    const scored = runs.flatMap(({ evals, title }, r) => !evals[measure] ? [] : [{
      x: evals.step, y: evals[measure], low: evals[`${ends}/low`], high: evals[`${ends}/high`], dots: true,
      hue: several ? r : 1, name: several ? title : "evaluation", label: several ? "" : "evaluation, with its 95% interval",
    }]);
    if (several) return [{ title: `${title} in training`, series: trained, wide: true }, { title: `${title} in evaluation`, series: scored, wide: true }];
    return [{ title, series: [...trained.map((one) => ({ ...one, faint: scored.length > 0 })), ...scored], wide: true }];
  });
  const banded = (evals, key) => ({ x: evals.step, y: evals[key], low: evals[`${key}_interval/low`], high: evals[`${key}_interval/high`], dots: true });
  const rating = runs.flatMap(({ evals, title }, r) => !evals.rating ? [] : [{
    ...banded(evals, "rating"), hue: several ? r : 1, name: several ? title : "rating", label: several ? "" : "from games against its earlier selves, with its 95% interval",
  }]);
  const opponents = new Set(keysOf("evals").flatMap((key) => key.match(/^against\/([^/]+)\//)?.[1] ?? []));
  const games = [{ title: "Rating, in Elo points above the start", series: rating, wide: true }, ...[...opponents].map((opponent) => ({
    title: `Games won against ${opponent}`, share: true, zero: true, wide: true,
    series: runs.flatMap(({ evals, title }, r) => ["first", "second"].flatMap((seat, k) => {
      const [key, label] = [`against/${opponent}/${seat}/win_rate`, `moving ${seat}`];
      return !evals[key] ? [] : [{ ...banded(evals, key), hue: several ? r : k, dashed: several && k > 0, name: several ? `${title}, ${label}` : label, label: r ? "" : label }];
    })),
  }))];
  const usual = CURVES.map(([title, options, labels, alone]) => {
    const shown = several && alone ? { [alone]: labels[alone] ?? "" } : labels;
    return { title, ...options, series: lines(shown, options) };
  });
  const customKeys = keysOf("metrics").filter((key) => /^(env|reward)\//.test(key) || /^parts\/.*\/reward$/.test(key));
  const first = [...games, ...headline, ...usual, ...customKeys.filter((key) => !headlines.has(key)).map((key) => ({ title: key, series: lines({ [key]: "" }) }))];
  const rest = keysOf("metrics").filter((key) => !used.has(key) && !key.startsWith("time/"));
  const scored = keysOf("evals").filter((key) => !/^(step|seconds|rating)$|^against\/|interval/.test(key));
  return [first, [
    ...rest.map((key) => ({ title: key, series: lines({ [key]: "" }) })),
    ...scored.map((key) => ({ title: `evaluation: ${key}`, series: lines({ [key]: "" }, {}, "evals") })),
  ]];
}

function warnings(run, named) {
  const sign = (one) => h(".warning", { key: `${run.run} ${one.kind}` }, h("strong", named && `${run.title}: `, one.seen), h("p", one.advice));
  const prefix = (text) => (named ? `${run.title}: ${text}` : text);
  return [run.error && h(".warning.bad", h("strong", prefix(run.error))), run.health.map(sign), notes(run.notes.map(prefix))];
}

function healthLine(run) {
  const tone = run.health.length ? "warn" : run.health_line.startsWith("healthy") ? "good" : "";
  return h("span.health", { className: `health ${tone}` }, run.health_line);
}

const runTabs = (run, current, about) => tabs([
  [about.evaluation ? "Score" : "Curves", "run", { run }, current === "run"],
  ...(about.control ? [] : [["Episodes", "episodes", { run }, current === "episodes"]]),
  ["Recipe", "recipe", { run }, current === "recipe"],
]);

const measured = (run) => `${run.best.evaluated ? "evaluation" : "training"} ${run.measure}`;
const belowStart = (run) => run.best.below_start && badge("worse than its start", "warn");

function runHeading(run, current) {
  const step = run.evaluation ? "an evaluation" : `step ${figure(run.step)}${run.steps ? ` of ${figure(run.steps)}` : ""}`;
  const best = run.best && (run.evaluation ? `Evaluation ${run.measure}: ` : `Best ${measured(run)}, at step ${figure(run.best.step)}: `);
  return [
    h("h1", run.title, stateBadge(run.state)),
    h("p.quiet.about", [run.environment, run.model, step].filter(Boolean).join("  ·  ")),
    h("p.standing", run.best && h(".score", best, scoreText(run.best), belowStart(run)), h("", "Health: ", healthLine(run))),
    runTabs(run.run, current, run),
  ];
}

function evaluations(run) {
  const digits = digitsFor(run.scores.flatMap((score) => [score.value, ...(score.interval ?? [])]));
  const episodes = (score) => (run.control ? figure(score.episodes) : link("episodes", { run: run.run, step: score.step, kind: "evaluation" }, count(score.episodes ?? 0, "episode")));
  return run.scores.length > 0 && h("section.evaluations", h("h2", "Evaluations"), table([
    ["Step", (score) => figure(score.step), "tight"],
    [run.measure_title, (score) => [figure(score.value, digits), " ", lacks(score)]],
    ["95% interval", (score) => (score.interval ? range(score.interval, digits) : "–")],
    ["Tasks", (score) => figure(score.tasks), "number.roomy"],
    ["Episodes", episodes, "number"],
  ], run.scores.toReversed(), (score) => score.step));
}

// An evaluation alone has no curves, so its figures are listed.
function figuresOf(run) {
  if (!run.scores.length) return h("p.empty", "It has no score until it has finished. Its episodes show as they come.");
  const rows = Object.entries(run.evals).filter(([key]) => key !== "step");
  return table([["Figure", ([key]) => key, "mono"], ["Value", ([, values]) => figure(values.at(-1), 4), "number"]], rows);
}

function curves(runs, between) {
  if (runs.every((run) => run.evaluation)) return null;
  const [first, rest] = chartsOf(runs).map(charts);
  const thinned = runs.some((run) => Object.keys(run.metric_steps).length);
  return [
    !runs.some((run) => run.step) && h("p.quiet", { key: "unbegun" }, "No step has been made yet."),
    first,
    thinned && h("p.quiet.small", { key: "thinned" }, "A long run is drawn by the lowest and highest value of each stretch of steps."),
    between,
    h("details", h("summary", "Every other metric"), rest),
  ];
}

PAGES.runs = () => {
  const chosen = new Set();
  let order = [];
  const tick = (run) => h("input", {
    type: "checkbox", checked: chosen.has(run.run), ariaLabel: `Compare ${run.title}`,
    onchange: ({ target }) => {
      target.checked ? chosen.add(run.run) : chosen.delete(run.run);
      main.querySelector(".compare").disabled = chosen.size < 2;
    },
  });
  const compare = () => (location.hash = address("compare", [...chosen].map((run) => ["run", run])));
  const score = (run, digits) => run.best && [
    figure(run.best.value, digits), lacks(run.best),
    run.best.interval && h(".quiet.small", range(run.best.interval, digitsFor(run.best.interval))),
    h(".quiet.small", measured(run)),
    belowStart(run),
  ];
  const columns = (digits) => [
    ["", tick, "tight"],
    ["Run", (run) => [link("run", { run: run.run }, run.title), h(".quiet.small", [run.environment, run.model].filter(Boolean).join(" · "))], "name"],
    ["State", (run) => [stateBadge(run.state), run.notes.length > 0 && badge(count(run.notes.length, "note"))]],
    ["Health", (run) => [healthLine(run), run.error && h(".clamp.quiet", run.error)], "diagnosis.small"],
    ["Step", (run) => (run.evaluation ? h("span.quiet", "evaluation") : [`${figure(run.step)} / ${figure(run.steps)}`, meter(run.step, run.steps)]), "roomy.whole"],
    ["Training", (run) => sparkline(run.spark), "roomy"],
    ["Best score", (run) => score(run, digits), "number"],
    ["Updated", (run) => ago(run.updated), "roomy.number.quiet"],
  ];
  return {
    live: true,
    load: () => ask("home"),
    show: (home) => {
      // Runs that train side by side would keep changing places. New ones come first.
      const runs = home.runs.toSorted((a, b) => order.indexOf(a.run) - order.indexOf(b.run));
      order = runs.map((run) => run.run);
      for (const run of chosen) if (!order.includes(run)) chosen.delete(run);
      // A stage and its common evaluation score the same weights, and differ by float32's rounding.
      const digits = digitsFor(runs.map((run) => run.best?.value).filter(isKnown).map((value) => rounded(value, 6)));
      return [
        h(".top", h("h1", "Runs"), runs.length > 1 && h("button.compare", { type: "button", onclick: compare, disabled: chosen.size < 2 }, "Compare")),
        notes(home.notes),
        runs.length ? table(columns(digits), runs, (run) => run.run) : h("p.empty", `There is no run in ${home.title} yet. One shows here as soon as it starts.`),
        home.libraries.length > 0 && h("section", h("h2", "Skill libraries"), table([["Library", (name) => link("library", { name }, name)]], home.libraries, (name) => name)),
      ];
    },
  };
};

PAGES.run = ({ run }) => {
  const video = videoPlayer(run);
  return {
    live: true,
    load: () => ask("run", { run }),
    crumbs: (one) => [one.title],
    show: (one) => [
      runHeading(one, "run"),
      warnings(one, false),
      video(one.videos),
      one.evaluation ? figuresOf(one) : curves([one], evaluations(one)),
      h(".actions", download("Metrics as CSV", "metrics", one.title, { run })),
    ],
  };
};

PAGES.recipe = ({ run }) => ({
  load: () => ask("run", { run }),
  crumbs: (one) => [link("run", { run }, one.title), "Recipe"],
  show: (one) => {
    const rows = Object.entries({ ...one.recipe, ...one.facts });
    return [runHeading(one, "recipe"), notes(one.notes), table([["Setting", ([key]) => key, "mono"], ["Value", ([, value]) => value, "mono.text"]], rows)];
  },
});
