// A skill library, and its edits over time.

function editCard(edit) {
  const line = (text) => h({ "+": ".added", "-": ".removed" }[text[0]] ?? "", text);
  const about = [edit.number && `edit ${edit.number}`, edit.undoes && `undoes ${edit.undoes}`, edit.by, edit.time].filter(Boolean).join(" · ");
  return h(".card.edit",
    h(".top", h("h3", edit.name, badge(edit.error ? `${edit.action} refused` : edit.action, edit.error ? "warn" : "")), h("span.quiet.small", about)),
    edit.error ? h("p.quiet", String(edit.error)) : h("pre", edit.lines.map(line)));
}

PAGES.library = ({ name, text, before }) => {
  const [top, grid, lists] = [h(""), h(".grid"), h(".columns")];
  const form = filters("library", { name }, field("Name holds", h("input.long", { name: "text", type: "search", value: text ?? "" })));
  const opened = new Set();
  const skill = (one) => h("details.card", { open: opened.has(one.name), ontoggle: (event) => opened[event.target.open ? "add" : "delete"](one.name) }, h("summary", one.name), h("pre", one.text));
  return {
    live: true,
    load: () => ask("library", { name, text, before }),
    crumbs: (library) => [library.title],
    show: (library) => {
      fill(top, h("h1", library.title, badge(count(library.count, "skill"))), notes(library.notes));
      const series = library.sizes.length ? [{ x: library.sizes.map(([x]) => x), y: library.sizes.map(([, y]) => y), hue: hue(0) }] : [];
      showCharts(grid, [{ title: "Skills after each edit", series, zero: true, wide: true }]);
      fill(lists,
        h("section", h("h2", "Skills"), library.skills.map(skill), library.matching > library.skills.length && h("p.quiet", `And ${figure(library.matching - library.skills.length)} more.`)),
        h("section", h("h2", "Edits, newest first"), library.edits.length ? library.edits.map(editCard) : h("p.quiet", "None is on record."),
          library.before && link("library", { name, text, before: library.before }, "Older edits →")));
      return [top, grid, form, lists];
    },
  };
};
