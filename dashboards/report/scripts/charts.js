const MAX_POINTS = 1000;

function buildScatterTrace(members, getX, name, marker) {
  return {
    x: members.map(getX),
    y: members.map((trial) => trial.score),
    customdata: members.map((trial) => trial.number),
    text: members.map((trial) => `${getLabel(trial)}: ${formatScore(trial.score)}`),
    hoverinfo: "text",
    mode: "markers",
    name,
    marker: { size: members.length > 200 ? 4 : 7, ...marker },
  };
}

/** Plots the score against `getX`, with `extraTraces` beneath the selected trials. */
async function plotTrials(id, getX, xaxis, extraTraces = []) {
  const plottable = scoredTrials.filter((trial) => getX(trial) !== null);
  const subsample = subsampleTrials(id, plottable, MAX_POINTS);
  const isCompleted = (trial) => trial.state === "completed";
  const selected = getSelectedTrials().filter((trial) => plottable.includes(trial));
  const traces = [
    buildScatterTrace(
      subsample.filter((trial) => !isCompleted(trial)),
      getX,
      "incomplete",
      { color: GRAY },
    ),
    buildScatterTrace(subsample.filter(isCompleted), getX, "completed", {
      color: PRIMARY_COLOR,
      opacity: 0.75,
    }),
    ...extraTraces,
    ...selected.map((trial) =>
      buildScatterTrace([trial], getX, getLabel(trial), {
        size: 12,
        color: getTrialColor(trial),
        line: { color: "#fff", width: 1.5 },
      }),
    ),
  ];
  showCard(id);
  const layout = { xaxis, yaxis: buildAxis(scoreName), showlegend: true };
  const chart = await plotChart(id, traces, layout);
  chart.removeAllListeners("plotly_click");
  chart.on(
    "plotly_click",
    ({ points: [{ customdata }] }) => trialsByNumber.has(customdata) && toggleSelection(customdata),
  );
}

/** Plots each finalist's difference from the baseline or, without confirmation, test scores. */
function drawIntervals() {
  if (!getElement("intervals")) return;
  const rows = (payload.finalists.length ? payload.finalists : payload.tested)
    .map(([number, value, low, high]) => ({
      label: number === payload.baseline ? "baseline" : `trial ${number}`,
      color: number === payload.best ? PALETTE[0] : "#7b8996",
      value,
      low,
      high,
    }))
    .sort((first, second) => sign * (second.value - first.value));
  const title = `${scoreName}, ${sign > 0 ? "higher" : "lower"} is better`;
  return plotIntervals("intervals", rows, title, payload.finalists.length > 0);
}

function drawProgress() {
  if (!scoredTrials.length) return;
  const eligible = scoredTrials
    .filter((trial) => trial.eligible)
    .sort((a, b) => a.number - b.number);
  let bestSignedScore = -Infinity;
  const y = eligible.map(
    (trial) => sign * (bestSignedScore = Math.max(bestSignedScore, sign * trial.score)),
  );
  const x = eligible.map((trial) => trial.number);
  const lastNumber = scoredTrials.reduce((max, trial) => Math.max(max, trial.number), 0);
  const line = { shape: "hv", color: PALETTE[0], width: 2 };
  const bestTrace = {
    x: [...x, lastNumber],
    y: [...y, y.at(-1)],
    mode: "lines",
    line,
    hoverinfo: "skip",
    showlegend: false,
  };
  const tickOptions = lastNumber < 10 ? { dtick: 1 } : {};
  const xaxis = buildAxis("trial", tickOptions);
  return plotTrials("progress", (trial) => trial.number, xaxis, [bestTrace]);
}

function drawParamChart() {
  if (!scoredTrials.length || !searchedFields.length) return;
  const getImportance = (field) =>
    payload.effects.find(({ name }) => name === field.name)?.importance ?? 0;
  const fields = searchedFields.toSorted((a, b) => getImportance(b) - getImportance(a));
  const field = syncDropdown("param-name", fields);
  const { normalize, ticks } = getScale(field);
  const xaxis = buildAxis(field.name, {
    tickvals: ticks.map(normalize),
    ticktext: ticks.map((value) => formatLabel(formatParam(value))),
    range: [-0.1, 1.1],
  });
  return plotTrials("param", (trial) => normalize(field.getValue(trial)), xaxis);
}

function drawParetoFront() {
  const getPriority = (field) =>
    2 * objectiveFields.includes(field) + (field.name === "parameters");
  const otherMetrics = metricFields.slice(1).sort((a, b) => getPriority(b) - getPriority(a));
  if (!scoredTrials.length || !otherMetrics.length) return;
  const field = syncDropdown("front-metric", otherMetrics);
  const { name, getValue } = field;
  const members = scoredTrials
    .filter((trial) => trial.pareto && getValue(trial) !== null)
    .sort((a, b) => getValue(a) - getValue(b));
  const front = buildScatterTrace(members, getValue, "front", {
    size: members.length > 20 ? 9 : 17,
    symbol: "circle-open",
    color: PALETTE[2],
    line: { width: 2 },
  });
  // A Pareto front is a step function only when plotted against exactly its two objectives.
  if (objectiveFields.length === 2 && objectiveFields.includes(field)) {
    const shape = new Map(payload.objectives).get(name) === "min" ? "hv" : "vh";
    Object.assign(front, {
      mode: "lines+markers",
      line: { shape, color: PALETTE[2], width: 1.5 },
    });
  }
  const values = scoredTrials
    .map(getValue)
    .filter((value) => value !== null)
    .sort(compareValues);
  const scale =
    values[0] > 0 && values.at(-1) > 20 * values[0]
      ? { type: "log", dtick: "D2", minorloglabels: "complete" }
      : {};
  return plotTrials("front", getValue, buildAxis(name, scale), [front]);
}
