const COMPUTE_UNITS = [
  { name: "epochs", getValues: ({ epochs }) => epochs },
  { name: "minutes", getValues: ({ seconds }) => seconds.map((value) => value / 60) },
];

let payload, searches;

function loadPayload(newPayload) {
  payload = newPayload;
  searches = payload.searches.map((search, index) => ({
    ...search,
    label: formatLabel(search.name, 36),
    color: getColor(index),
    curves: new Map(search.curves),
  }));
}

function drawSwatches() {
  for (const swatch of document.querySelectorAll(".swatch"))
    swatch.style.setProperty("--color", searches[swatch.dataset.color].color);
}

function drawPairedDifferences() {
  if (!payload.paired.length) return;
  const rows = payload.paired.map(({ first, second, difference, low, high, better }) => ({
    label: `${formatLabel(searches[first].name)} <br>− ${formatLabel(searches[second].name)}`,
    value: difference,
    low,
    high,
    color: better ? searches[{ first, second }[better]].color : "#7b8996",
  }));
  const title = [...new Set(payload.paired.map(({ metric }) => metric))].join(", ");
  return plotIntervals("intervals", rows, `difference in ${title}`, true);
}

/** Draws one chart per objective, because different metrics cannot share an axis. */
function drawProgress() {
  const unit = syncDropdown("compute", COMPUTE_UNITS);
  const promises = payload.objectives.map((objective, index) => {
    const traces = searches
      .filter(({ metric, best_so_far }) => metric === objective && best_so_far.score.length)
      .map(({ label, color, best_so_far: progress }) => ({
        ...getHighlightStyle(color),
        x: unit.getValues(progress),
        y: progress.score,
        text: progress.trial.map((number, i) => `#${number}: ${formatScore(progress.score[i])}`),
        name: label,
        hoverinfo: "text",
        line: { color, width: 2.5, shape: "hv" },
      }));
    if (!traces.length) return;
    showCard(`progress-${index}`);
    return plotChart(`progress-${index}`, traces, {
      xaxis: buildAxis(`${unit.name} of training`, { rangemode: "tozero" }),
      yaxis: buildAxis(objective),
      showlegend: true,
    });
  });
  return Promise.all(promises);
}

function drawCurves() {
  const names = new Set([...payload.objectives, ...searches.flatMap((s) => [...s.curves.keys()])]);
  const fields = [...names]
    .filter((name) => searches.some(({ curves }) => curves.get(name)?.length > 1))
    .map((name) => ({ name }));
  if (!fields.length) return;
  const { name } = syncDropdown("curve-metric", fields);
  const traces = searches
    .filter(({ curves }) => curves.has(name))
    .map(({ curves, label, color }) =>
      buildCurveTrace(curves.get(name), label, getHighlightStyle(color)),
    );
  showCard("winner-curves");
  return plotCurves("winner-curves", traces, name);
}

const VIEWS = [
  [drawSwatches],
  [drawPairedDifferences],
  [drawProgress, "compute"],
  [drawCurves, "curve-metric"],
];
