// Several runs: how they were set up, their curves overlaid, and two of them task by task.

const CHANGED_SHOWN = 20;

// Rows of {key, values}, with a value for each run.
function setupDifferences(runs) {
  const setups = runs.map((run) => ({ ...run.recipe, ...run.facts }));
  const keys = [...new Set(setups.flatMap(Object.keys))];
  const rows = keys.map((key) => ({ key, values: setups.map((setup) => setup[key]) }));
  return rows.filter((row) => new Set(row.values).size > 1);
}

function differences(runs, rows) {
  if (!rows.length) return h("p.quiet", "Their recipes, data and environment versions are the same.");
  const written = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? undefined) ?? "–");
  const heading = (run, r) => legend([{ label: link("run", { run: run.run }, run.title), hue: r }]);
  const columns = runs.map((run, r) => [heading(run, r), (row) => written(row.values[r]), "mono.text"]);
  return [h("p.quiet", "They differ in:"), h(".differences", table([["Setting", (row) => row.key, "mono"], ...columns], rows, (row) => row.key))];
}

function verdict({ interval, higher_is_better }) {
  if (!interval) return "There are too few tasks to tell a difference from chance.";
  if (interval[0] <= 0 && interval[1] >= 0) return "The interval includes 0, so the difference may be chance.";
  if (higher_is_better === null) return interval[0] > 0 ? "B is higher." : "A is higher.";
  return (interval[0] > 0) === higher_is_better ? "B is better." : "A is better.";
}

function changedTasks(result, name, runs, all) {
  const rows = result[name];
  const digits = digitsFor(rows.flatMap((row) => [row.a, row.b]));
  const side = (key, run) => (row) => {
    const episode = (line, i) => link("episode", { run: run.run, step: result[key].step, evaluation: 1, line }, row[`${key}_episodes`].length > 1 ? i + 1 : "episode");
    return [figure(row[key], digits), h("span.ends.small", row[`${key}_episodes`].map(episode))];
  };
  const task = (row) => (row.part ? `${row.part}/${row.task_id}` : String(row.task_id));
  const more = () => {
    all.add(name);
    redraw();
  };
  return h(`section.${name}`, h("h2", `B ${name} ${count(rows.length, "task")}`),
    rows.length > 0 && table([["Task", task, "text"], ["A", side("a", runs[0])], ["B", side("b", runs[1])]], all.has(name) ? rows : rows.slice(0, CHANGED_SHOWN)),
    rows.length > CHANGED_SHOWN && !all.has(name) && h(".actions", button(`Show all ${figure(rows.length)}`, more)));
}

function taskByTask(runs, result, query, all) {
  if (result.error) return notes([result.error]);
  const { a, b, difference, interval } = result;
  const digits = digitsFor([a.score, b.score]);
  const side = (key, run) => {
    const options = run.scores.map((score) => [score.step, `step ${figure(score.step)}`]);
    const go = (step) => address("compare", [...runs.map((shown) => ["run", shown.run]), ...Object.entries({ a: query.a, b: query.b, [key]: step })]);
    return h(".card.gauge", h("span.quiet", `${key.toUpperCase()}: ${run.title}`), h("strong", figure(result[key].score, digits), lacks(result[key])),
      options.length > 1 && MODE !== "report" ? chooser(options, result[key].step, `Step of ${key.toUpperCase()}`, go) : !run.evaluation && h("span.quiet.small", `step ${figure(result[key].step)}`));
  };
  const differenceDigits = digitsFor([difference, ...(interval ?? [])]);
  const swapped = [["run", runs[1].run], ["run", runs[0].run], ["a", query.b], ["b", query.a]];
  return [
    h(".gauges", side("a", runs[0]), side("b", runs[1]),
      h(".card.gauge.difference", h("span.quiet", `B minus A, in evaluation ${result.measure}`), h("strong", signed(difference, differenceDigits)), interval && h("span.small", `95% interval ${range(interval, differenceDigits, signed)}`))),
    h("p", result.paired && `Paired on ${count(result.tasks, "task")}. `, verdict(result), " ", link("compare", swapped, "Swap A and B")),
    notes(result.notes),
  ];
}

PAGES.compare = (query, search) => {
  const all = new Set();
  let [result, asked] = [];
  return {
    live: true,
    async load() {
      const runs = await Promise.all(search.getAll("run").map((run) => ask("run", { run })));
      // Pairing reads every episode of both, so it is asked again only after a new evaluation.
      const evaluations = JSON.stringify(runs.map((run) => run.scores));
      if (runs.length === 2 && runs.every((run) => run.scores.length) && evaluations !== asked) {
        result = await ask("comparison", { a: runs[0].run, b: runs[1].run, a_step: query.a, b_step: query.b }).catch((error) => {
          if (!(error instanceof Refused)) throw error;
          return { error: error.message };
        });
        asked = evaluations;
      }
      return { runs, result };
    },
    crumbs: () => ["Compare"],
    show: ({ runs }) => {
      const rows = result?.differs?.map(({ key, a, b }) => ({ key, values: [a, b] })) ?? setupDifferences(runs);
      return [
        h("h1", count(runs.length, "run")),
        result && taskByTask(runs, result, query, all),
        differences(runs, rows),
        result?.paired && h(".columns", ["won", "lost"].map((name) => changedTasks(result, name, runs, all))),
        runs.length > 2 && h("p.quiet", "Tick just two runs to compare them task by task."),
        runs.map((run) => warnings(run, true)),
        curves(runs),
      ];
    },
  };
};
