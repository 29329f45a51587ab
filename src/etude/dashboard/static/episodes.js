// Finding episodes, reading one, and one task before and after training.

const when = (at) => `step ${figure(Number(at.step))}${Number(at.evaluation) ? ", evaluation" : ""}`;
const rewardText = (reward) => (reward === null ? "none" : figure(reward));
const episodeCrumbs = (run, title) => [link("run", { run }, title), link("episodes", { run }, "Episodes")];
const indexing = (data) => notes([...data.notes, ...(data.indexing ? [`Indexing: ${count(data.indexing, "file")} to go. Newer episodes are still missing.`] : [])]);
const tone = (value) => (value > 1e-9 ? "up" : value < -1e-9 ? "down" : "");

PAGES.episodes = (query) => {
  const { run } = query;
  const input = (name, properties) => h("input", { name, value: query[name] ?? "", ...properties });
  const amount = { type: "number", step: "any" };
  const columns = [
    ["Step", (row) => [figure(row.step), row.evaluation > 0 && h(".quiet.small", "evaluation")], "tight"],
    ["Episode", (row) => Object.assign(link("episode", { run, step: row.step, evaluation: row.evaluation, line: row.line },
      h(".clip.quiet.small", row.prompt), h(".clip", row.error ?? (row.reply.trim() || "(no text)"))), { className: "preview" }), "fills"],
    ["Task", (row) => h(".clip.short", link("task", { run, task: row.task, evaluation: row.evaluation }, row.task)), "roomy"],
    ["Group", (row) => link("group", { run, step: row.step, evaluation: row.evaluation, group: row.group }, "tree"), "roomy"],
    ["Advantage", (row) => h("span", { className: tone(row.advantage) }, signed(row.advantage)), "number.roomy"],
    ["Reward", (row) => [rewardText(row.reward), row.truncated && h(".quiet.small", "truncated")], "number"],
  ];
  const [top, list] = [h(""), h("")];
  return {
    live: !query.before,
    load: () => ask("episodes", query),
    crumbs: (data) => [link("run", { run }, data.title), "Episodes"],
    show: (data) => {
      const roles = [...new Set([...data.roles, ...(query.role ? [query.role] : [])])];
      if (top.roles !== roles.length) fill(Object.assign(top, { roles: roles.length }), h("h1", data.title), runTabs(run, "episodes"), filters("episodes", { run }, [
        field("Words", input("text", { type: "search", maxLength: 200, className: "long" })),
        field("Step", input("step", { type: "number", min: 0 })),
        field("Task", input("task")),
        field("Reward from", input("least", amount)),
        field("to", input("most", amount)),
        (roles.length > 1 || query.role) && field("Role", choice([["", "any"], ...roles.map((role) => [role, role])], query.role, { name: "role" })),
        field("From", choice([["", "all"], ["training", "training"], ["evaluation", "evaluation"]], query.kind, { name: "kind" })),
        field("Has a reward", choice([["", "or not"], ["1", "has none"]], query.unscored, { name: "unscored" })),
      ]));
      fill(list, indexing(data), data.rows.length ? table(columns, data.rows) : h("p.empty", "No episode matches."), h(".actions",
        data.before && link("episodes", { ...query, before: data.before }, "Older episodes →"),
        data.rows.length > 0 && download("As CSV, up to 10,000", "episodes.csv", query)));
      return [top, list];
    },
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

function conversation(run, thread, asTokens) {
  const message = (one) => {
    const { turn } = one;
    const facts = turn && [
      turn.reward !== 0 && badge(`reward ${figure(turn.reward)}`),
      turn.advantage !== null && badge(`advantage ${signed(turn.advantage)}`, tone(turn.advantage)),
      turn.finish === "length" && badge("cut short", "warn"),
      asTokens && turn.tokens.length > 0 && badge(`${count(turn.tokens.length, "token")} ${turn.trained ? "trained" : "not trained"}`, turn.trained ? "good" : ""),
    ];
    const body = asTokens && turn?.tokens.length ? tokenStrip(turn) : h(".body", one.thought && h(".thought", folded(one.thought)), prose(run, one), one.calls.map((call) => h(".call.mono", folded(call))));
    const info = turn && Object.keys(turn.info ?? {}).length > 0 && h("details.small", h("summary", "info"), h("pre", JSON.stringify(turn.info, null, 2)));
    return h(turn ? ".message.own" : ".message", h(".who", one.role, facts), body, info);
  };
  // A long opening, such as worked examples, would push what the model wrote out of sight.
  const opening = thread.messages.findIndex((one) => one.turn);
  const shown = thread.messages.map(message);
  const earlier = opening > 4 ? shown.splice(0, opening - 1) : [];
  const more = earlier.length > 0 && Object.assign(button(`… ${count(earlier.length, "earlier message")} …`, () => more.replaceWith(...earlier)), { className: "more" });
  return h(asTokens ? ".conversation.tokens" : ".conversation", more, shown);
}

// Each role's own view, side by side. A role's several threads follow one another.
function views(run, episode, asTokens) {
  const roles = Map.groupBy(episode.threads, (thread) => thread.role);
  return h(".columns", [...roles].map(([role, threads]) => h("section",
    roles.size > 1 && h("h2", role, threads[0].reward !== null && badge(`reward ${figure(threads[0].reward)}`)),
    threads.map((thread, i) => [threads.length > 1 && h("h3.quiet", `Conversation ${i + 1}`), conversation(run, thread, asTokens)]))));
}

const outcome = (episode) => [badge(`reward ${rewardText(episode.reward)}`), episode.truncated && badge("truncated", "warn"), episode.skipped && badge("skipped", "warn")];

PAGES.episode = ({ run, step, evaluation, line, tokens }) => ({
  load: () => ask("episode", { run, step, evaluation, line }),
  crumbs: (episode) => [...episodeCrumbs(run, episode.title), when({ step, evaluation })],
  show: (episode) => [
    h("h1", `Task ${episode.task}`, outcome(episode)),
    h("p.quiet", [when({ step, evaluation }), ...Object.entries(episode.metrics).map(([name, value]) => `${name} ${figure(value)}`)].join("  ·  ")),
    tabs([
      ["Conversation", address("episode", { run, step, evaluation, line }), !tokens],
      ["Tokens", address("episode", { run, step, evaluation, line, tokens: 1 }), tokens],
      ["Its group", address("group", { run, step, evaluation, group: episode.group })],
      ["Before and after", address("task", { run, task: episode.task, evaluation })],
    ]),
    episode.error && h(".warning.bad", h("strong", episode.error)),
    tokens && h("p.quiet", "The more colour, the less likely the token was when it was sampled; point at one for its probability. Underlined tokens were trained. Grey messages are context only."),
    views(run, episode, tokens),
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
      const { reward, ...at } = data.visits.find((visit) => name(visit) === query[key]) ?? usual;
      const options = data.visits.map((visit) => [name(visit), `${when(visit)}: mean reward ${rewardText(visit.reward)}`]);
      return { key, options, chosen: name(at), episode: await ask("episode", { run, ...at }) };
    };
    return { ...data, sides: await Promise.all(sides.slice(0, data.visits.length).map(side)) };
  },
  crumbs: (data) => [...episodeCrumbs(query.run, data.title), "Before and after"],
  show: (data) => [
    h("h1", `Task ${query.task}`),
    h("p.quiet", ["This task has not been played.", "This task was played at only one step. An evaluation task is played at each evaluation."][data.visits.length] ?? "The first episode of its group, at two steps."),
    indexing(data),
    h(".columns", data.sides.map(({ key, options, chosen, episode }) => h("section",
      h(".top", choice(options, chosen, { ariaLabel: key, onchange: (event) => (location.hash = address("task", { ...query, [key]: event.target.value })) }), h("", outcome(episode))),
      views(query.run, episode, false)))),
  ],
});
