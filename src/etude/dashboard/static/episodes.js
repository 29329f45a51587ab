// Finding episodes, reading one, and one task before and after training.

const when = (at) => `step ${figure(Number(at.step))}${Number(at.evaluation) ? ", evaluation" : ""}`;
const rewardText = (reward, digits) => (reward === null ? "none" : figure(reward, digits));
const episodeCrumbs = (run, title) => [link("run", { run }, title), link("episodes", { run }, "Episodes")];
const indexing = (data) => notes([...data.notes, ...(data.indexing ? [`Indexing: ${count(data.indexing, "file")} to go. Newer episodes are still missing.`] : [])]);
const tone = (value) => (value > 1e-9 ? "up" : value < -1e-9 ? "down" : "");

// Whether the user is reading the list, so that newer episodes must not push its rows away.
function isReading() {
  const list = main.querySelector(".listing");
  return Boolean(list) && (scrollY > 0 || list.contains(document.activeElement) || (!getSelection().isCollapsed && list.contains(getSelection().anchorNode)));
}

function episodeFilters(query, known) {
  const { run, sort, ascending } = query;
  const input = (name, properties) => h("input", { name, defaultValue: query[name] ?? "", ...properties });
  const amount = { type: "number", step: "any" };
  const roles = [...new Set([...known, ...(query.role ? [query.role] : [])])];
  const keyed = (label, control) => Object.assign(field(label, control), { key: label });
  return filters("episodes", { run, sort, ascending }, [
    keyed("Words", input("text", { type: "search", maxLength: 200, className: "long" })),
    keyed("Step", input("step", { type: "number", min: 0 })),
    keyed("Task", input("task")),
    keyed("Reward from", input("least", amount)),
    keyed("to", input("most", amount)),
    (roles.length > 1 || query.role) && keyed("Role", choice([["", "any"], ...roles.map((role) => [role, role])], query.role, { name: "role" })),
    keyed("From", choice([["", "all"], ["training", "training"], ["evaluation", "evaluation"]], query.kind, { name: "kind" })),
    keyed("Has a reward", choice([["", "or not"], ["1", "has none"]], query.unscored, { name: "unscored" })),
  ]);
}

function episodeTable(query, rows) {
  const { run, role } = query;
  const [rewards, advantages] = ["reward", "advantage"].map((key) => digitsFor(rows.map((row) => row[key])));
  const sorter = (label) => {
    const sort = label.toLowerCase();
    const isCurrent = sort === (query.sort ?? "step");
    const ascending = (isCurrent ? !query.ascending : sort === "task") ? 1 : null;
    return [link("episodes", { ...query, before: null, offset: null, sort, ascending }, label), isCurrent && MODE !== "report" && (query.ascending ? " ↑" : " ↓")];
  };
  const preview = (row) => Object.assign(link("episode", { run, step: row.step, evaluation: row.evaluation, line: row.line, role },
    h(".clip.quiet.small", row.prompt), h(".clip", row.error ?? (row.reply.trim() || "(no text)"))), { className: "preview" });
  return table([
    [sorter("Step"), (row) => [figure(row.step), row.evaluation > 0 && h(".quiet.small", "evaluation")], "tight"],
    ["Episode", preview, "fills"],
    [sorter("Task"), (row) => h(".clip.short", link("task", { run, task: row.task, evaluation: row.evaluation }, row.task)), "roomy"],
    ["Group", (row) => link("group", { run, step: row.step, evaluation: row.evaluation, group: row.group, role: row.role }, "tree"), "roomy"],
    [sorter("Advantage"), (row) => h("span", { className: tone(row.advantage) }, signed(row.advantage, advantages)), "number.roomy"],
    [sorter("Reward"), (row) => [rewardText(row.reward, rewards), row.truncated && h(".quiet.small", "truncated")], "number"],
  ], rows, (row) => `${row.step} ${row.evaluation} ${row.line}`);
}

function tally(counts, shown) {
  if (!counts) return "Counting…";
  const all = count(counts.total, "episode");
  if (MODE === "report" && shown < counts.total) return `This report has a sample: ${figure(shown)} of the run's ${all}, in its last groups.`;
  return counts.matching === counts.total ? all : `${figure(counts.matching)} of ${all} ${counts.matching === 1 ? "matches" : "match"}`;
}

PAGES.episodes = (query) => {
  const { before, offset, ...unpaged } = query;
  const { run } = query;
  let [listed, counts, countedAt, counting] = [];
  // Counting a long run takes a while, so the list does not wait for it.
  const recount = async (newest) => {
    counting = true;
    counts = await ask("matches", unpaged).catch(() => counts);
    [countedAt, counting] = [newest, false];
    refresh();
  };
  const catchUp = () => {
    listed = undefined;
    redraw();
  };
  return {
    live: true,
    async load() {
      const data = await ask("episodes", query);
      if (!listed?.rows.length || !isReading()) listed = data;
      if (data.newest !== countedAt && !counting) recount(data.newest);
      const hasNewer = JSON.stringify(listed.rows) !== JSON.stringify(data.rows);
      return { ...data, rows: listed.rows, before: listed.before, offset: listed.offset, counts, hasNewer };
    },
    crumbs: (data) => [link("run", { run }, data.title), "Episodes"],
    show: (data) => [
      h("h1", data.title),
      runTabs(run, "episodes", data),
      episodeFilters(query, data.roles),
      indexing(data),
      h("p.quiet.tally", h("span", tally(data.counts, data.rows.length)), data.hasNewer && h("button.more", { type: "button", onclick: catchUp }, "Show the newer episodes")),
      h(".listing", data.rows.length ? episodeTable(query, data.rows) : h("p.empty", "No episode matches.")),
      h(".actions",
        data.before && link("episodes", { ...query, before: data.before, offset: data.offset }, data.offset ? "Next episodes →" : "Older episodes →"),
        data.rows.length > 0 && download("As CSV, all that match", "episodes", data.title, unpaged)),
    ],
  };
};

function picture(run, name) {
  const image = h("img", { alt: name });
  ask("image", { run, name }).then(({ source }) => (image.src = source), (error) => image.replaceWith(h("span.quiet", error.message)));
  return image;
}

function prose(run, { text, images }) {
  const parts = images.length ? text.split("<image>") : [text];
  return [parts.map((part, i) => [i > 0 && (images[i - 1] ? picture(run, images[i - 1]) : "<image>"), folded(part)]), images.slice(parts.length - 1).map((name) => picture(run, name))];
}

function tokenStrip(turn) {
  const token = ([piece, chance]) => h("span.token", {
    title: chance === null ? "no probability was recorded" : `probability ${figure(chance)}`,
    style: { "--doubt": `${Math.round(70 * (1 - (chance ?? 1)))}%` },
  }, piece.replaceAll("\n", "↵\n") || "·");
  return h(turn.trained ? ".body.mono.trained" : ".body.mono", turn.tokens.map(token));
}

// Code and long text are shown as they would be in a file.
function toolCall([head, blocks]) {
  return h(".call.mono", blocks.length ? h("strong", head) : folded(head), blocks.map(([name, text]) => [h(".quiet.small", name), h("pre", folded(text))]));
}

function conversation(run, thread, asTokens) {
  const turns = thread.messages.flatMap((one) => one.turn ?? []);
  const [rewards, advantages] = ["reward", "advantage"].map((key) => digitsFor(turns.map((turn) => turn[key])));
  const message = (one) => {
    const { turn } = one;
    const facts = turn && [
      turn.reward !== 0 && badge(`reward ${figure(turn.reward, rewards)}`),
      turn.advantage !== null && badge(`advantage ${signed(turn.advantage, advantages)}`, tone(turn.advantage)),
      turn.finish === "length" && badge("cut short", "warn"),
      asTokens && turn.tokens.length > 0 && badge(`${count(turn.tokens.length, "token")} ${turn.trained ? "trained" : "not trained"}`, turn.trained ? "good" : ""),
    ];
    const body = asTokens && turn?.tokens.length ? tokenStrip(turn) : h(".body", one.thought && h(".thought", folded(one.thought)), prose(run, one), one.calls.map(toolCall));
    const info = turn && Object.keys(turn.info ?? {}).length > 0 && h("details.small", h("summary", "info"), h("pre", JSON.stringify(turn.info, null, 2)));
    return h(turn ? ".message.own" : ".message", h(".who", one.role, facts), body, info);
  };
  // A long opening, such as worked examples, would push what the model wrote out of sight.
  const opening = thread.messages.findIndex((one) => one.turn);
  const shown = thread.messages.map(message);
  const earlier = opening > 4 ? shown.splice(0, opening - 1) : [];
  const more = earlier.length > 0 && fold("div", count(earlier.length, "earlier message"), earlier);
  return h(asTokens ? ".conversation.tokens" : ".conversation", more, shown);
}

// Each role's own view, side by side. A role's several threads follow one another.
function views(run, episode, asTokens, { step, evaluation }) {
  const digits = digitsFor(episode.threads.map((thread) => thread.reward));
  const roles = Map.groupBy(episode.threads, (thread) => thread.role);
  return h(".columns", [...roles].map(([role, threads]) => h("section",
    roles.size > 1 && h("h2", role, threads[0].reward !== null && badge(`reward ${figure(threads[0].reward, digits)}`),
      h("span.small.beside", link("group", { run, step, evaluation, group: episode.group, role }, "tree"))),
    threads.map((thread, i) => [(thread.side || threads.length > 1) && h("h3.quiet", thread.side ?? `Conversation ${i + 1}`), conversation(run, thread, asTokens)]))));
}

const outcome = (episode, digits) => [badge(`reward ${rewardText(episode.reward, digits)}`), episode.truncated && badge("truncated", "warn"), episode.skipped && badge("skipped", "warn")];

PAGES.episode = ({ run, step, evaluation, line, tokens, role }) => ({
  load: () => ask("episode", { run, step, evaluation, line }),
  crumbs: (episode) => [...episodeCrumbs(run, episode.title), when({ step, evaluation })],
  show: (episode) => [
    h("h1", `Task ${episode.task}`, outcome(episode, 6)),
    h("p.quiet", [when({ step, evaluation }), ...Object.entries(episode.metrics).map(([name, value]) => `${name} ${figure(value, 6)}`)].join("  ·  ")),
    tabs([
      ["Conversation", "episode", { run, step, evaluation, line, role }, !tokens],
      ["Tokens", "episode", { run, step, evaluation, line, role, tokens: 1 }, tokens],
      ["Its group", "group", { run, step, evaluation, group: episode.group, role }],
      ["Before and after", "task", { run, task: episode.task, evaluation }],
    ]),
    episode.error && h(".warning.bad", h("strong", episode.error)),
    tokens && h("p.quiet", "The more colour, the less likely the token was when it was sampled; point at one for its probability. Underlined tokens were trained. Grey messages are context only."),
    views(run, episode, tokens, { step, evaluation }),
    episode.edits.length > 0 && [h("h2", "Edits to its skill library"), episode.edits.map(editCard)],
    episode.tools.length > 0 && h("details", h("summary", `${count(episode.tools.length, "tool")} offered`), h("pre", JSON.stringify(episode.tools, null, 2))),
  ],
});

PAGES.task = (query) => ({
  async load() {
    const { run, task, evaluation } = query;
    const data = await ask("task", { run, task, evaluation });
    this.live = data.indexing > 0;
    const name = (visit) => `${visit.step}-${visit.evaluation}`;
    const sides = data.visits.length ? [["before", data.visits[0]], ["after", data.visits.at(-1)]] : [];
    const side = async ([key, usual]) => {
      const { reward, unscored, ...at } = data.visits.find((visit) => name(visit) === query[key]) ?? usual;
      const digits = digitsFor(data.visits.map((visit) => visit.reward));
      const label = (visit) => `${when(visit)}: mean reward ${rewardText(visit.reward, digits)}${visit.unscored ? `, leaving out ${visit.unscored} unscored` : ""}`;
      const options = data.visits.map((visit) => [name(visit), label(visit)]);
      return { key, at, options, chosen: name(at), episode: await ask("episode", { run, ...at }) };
    };
    return { ...data, sides: await Promise.all(sides.slice(0, data.visits.length).map(side)) };
  },
  crumbs: (data) => [...episodeCrumbs(query.run, data.title), "Before and after"],
  show: (data) => [
    h("h1", `Task ${query.task}`),
    h("p.quiet", ["This task has not been played.", "This task was played at only one step. An evaluation task is played at each evaluation."][data.visits.length] ?? "The first episode of its group, at two steps."),
    indexing(data),
    h(".columns", data.sides.map(({ key, at, options, chosen, episode }) => h("section", { key: `${key} ${chosen}` },
      h(".top", chooser(options, chosen, key, (visit) => address("task", { ...query, [key]: visit })),
        h("", outcome(episode, digitsFor(data.sides.map((side) => side.episode.reward))))),
      views(query.run, episode, false, at)))),
  ],
});
