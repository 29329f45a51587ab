// A group as a tree: each stretch of tokens once, branching where episodes part.

PAGES.group = ({ run, step, evaluation, group, role }) => ({
  load: () => ask("group", { run, step, evaluation, group, role }),
  crumbs: (tree) => [...episodeCrumbs(run, tree.title), `${when({ step, evaluation })}, group ${group}`],
  show: (tree) => {
    const largest = Math.max(1e-9, ...tree.nodes.map((node) => Math.abs(node.advantage ?? 0)));
    const rewards = digitsFor(tree.nodes.flatMap((node) => node.ends.map((end) => end.reward)));
    const advantages = digitsFor(tree.nodes.map((node) => node.advantage));
    const lists = [h("ul.tree")];
    for (const node of tree.nodes) {
      const leaf = (end) => link("episode", { run, step, evaluation, line: end.line, role }, `reward ${rewardText(end.reward, rewards)}`);
      const segment = h(".segment", { style: { "--tone": `var(--${tone(node.advantage) || "line"})`, "--strength": `${Math.round((22 * Math.abs(node.advantage ?? 0)) / largest)}%` } },
        h(".body.mono", node.text.map(([wrote, text]) => h(wrote ? "span.own" : "span.quiet", folded(text, wrote ? 1200 : 240)))),
        h(".aside", h("", node.count > 1 && h("span.quiet", `${node.count} episodes`), node.advantage !== null && h("b", { className: tone(node.advantage) }, signed(node.advantage, advantages))), h(".ends", node.ends.map(leaf))));
      lists[node.depth + 1] = h(node.depth < 12 ? "ul" : "ul.deep");
      lists[node.depth].append(h("li", segment, lists[node.depth + 1]));
    }
    const measure = tree.trained ? "advantage" : "reward less the group's mean";
    return [
      h("h1", `Task ${tree.task}`),
      h("p.quiet", `${count(tree.episodes, "episode")} ${tree.episodes === 1 ? "holds" : "hold"} ${count(tree.flat, tree.unit.slice(0, -1))}, of which ${figure(tree.distinct)} ${tree.distinct === 1 ? "is" : "are"} distinct. `,
        `Colour is the mean ${measure}: `, h("b.up", "above"), " or ", h("b.down", "below"), " zero. Grey text is context."),
      tabs([
        ...tree.roles.map((name) => [tree.roles.length > 1 ? name : "Tree", "group", { run, step, evaluation, group, role: name }, name === tree.role]),
        ["Before and after", "task", { run, task: tree.task, evaluation }],
      ]),
      lists[0],
    ];
  },
});
