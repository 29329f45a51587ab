// A skill library, and its edits over time.

function editCard(edit) {
  const line = (text) => h({ "+": ".added", "-": ".removed" }[text[0]] ?? "", text);
  const about = [edit.number && `edit ${edit.number}`, edit.undoes && `undoes ${edit.undoes}`, edit.by, edit.time].filter(Boolean).join(" · ");
  return h(".card.edit", { key: edit.number },
    h(".top", h("h3", edit.name, badge(edit.error ? `${edit.action} refused` : edit.action, edit.error ? "warn" : "")), h("span.quiet.small", about)),
    edit.error ? h("p.quiet", String(edit.error)) : h("pre", edit.lines.map(line)));
}

PAGES.library = ({ name, text, before }) => ({
  live: true,
  load: () => ask("library", { name, text, before }),
  crumbs: (library) => [library.title],
  show: (library) => {
    const skill = (one) => h("details.card", { key: one.name }, h("summary", one.name), h("pre", one.text));
    const series = library.sizes.length ? [{ x: library.sizes.map(([x]) => x), y: library.sizes.map(([, y]) => y), hue: 0 }] : [];
    return [
      h("h1", library.title, badge(count(library.count, "skill"))),
      notes(library.notes),
      charts([{ title: "Skills after each edit", series, zero: true, wide: true }]),
      filters("library", { name }, field("Name holds", h("input.long", { name: "text", type: "search", defaultValue: text ?? "" }))),
      h(".columns",
        h("section", h("h2", "Skills"), library.skills.map(skill), library.matching > library.skills.length && h("p.quiet", `And ${figure(library.matching - library.skills.length)} more.`)),
        h("section", h("h2", "Edits, newest first"), library.edits.length ? library.edits.map(editCard) : h("p.quiet", "None is on record."),
          library.before && link("library", { name, text, before: library.before }, "Older edits →"))),
    ];
  },
});
