// An evaluation's first episode. The newest is shown, until the user picks another.

function videoPlayer(run) {
  let picked, shown;
  // The picture is made once for each step, or every refresh of the page would start it again.
  const screen = (step) => {
    if (shown?.key === step) return shown;
    const image = h("img", { alt: `The first episode of the evaluation at step ${step}` });
    ask("video", { run, step }).then(({ source }) => (image.src = source), (error) => image.replaceWith(h("span.quiet", error.message)));
    return (shown = Object.assign(h("", image), { key: step, unfolded: true }));
  };
  return (steps) => {
    steps = steps.filter((step) => canShow("video", { run, step }));
    if (!steps.length) return null;
    const step = steps.includes(picked) ? picked : steps.at(-1);
    const onchange = ({ target }) => {
      picked = Number(target.value);
      target.closest("section").lastChild.replaceWith(screen(picked));
    };
    const options = steps.toReversed().map((one) => [one, `Step ${figure(one)}`]);
    return h("section.video", h(".top", h("h2", "Video"), choice(options, step, { ariaLabel: "Evaluation", onchange })), screen(step));
  };
}
