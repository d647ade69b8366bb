const formatPercent = (share) => `${Math.round(100 * share)}%`;

function drawImportances() {
  const { effects } = payload;
  if (!effects.length) return;
  const getColumn = (key) => effects.map((effect) => effect[key]);
  const [y, shares] = [[...effects.keys()], getColumn("importance")];
  const ends = effects.map(({ importance, high }) => Math.max(importance, high ?? 0));
  const formatInterval = ({ low, high }) =>
    isMissing(low) ? "" : ` (${formatPercent(low)} to ${formatPercent(high)})`;
  const bars = {
    type: "bar",
    orientation: "h",
    x: shares,
    y,
    marker: { color: "#5595b2" },
    hovertext: effects.map((effect) => formatPercent(effect.importance) + formatInterval(effect)),
    hoverinfo: "text",
  };
  if (effects.some(({ low }) => !isMissing(low)))
    bars.error_x = buildErrorBars(shares, getColumn("low"), getColumn("high"), "#16232e");
  const labels = {
    x: ends,
    y,
    text: shares.map((share) => `  ${formatPercent(share)}`),
    mode: "text",
    textposition: "middle right",
    cliponaxis: false,
    hoverinfo: "skip",
  };
  const labelLines = effects.map(({ name, condition }) =>
    [name, ...(condition ? [`if ${condition}`] : [])].map((line) => truncateText(line)),
  );
  const ticktext = labelLines.map((lines) => `${lines.map(escapeLabel).join(" <br>")} `);
  const longestLabel = Math.max(...labelLines.flat().map(({ length }) => length));
  getElement("importances").style.height = `${Math.max(330, 60 + 34 * effects.length)}px`;
  return plotChart("importances", [bars, labels], {
    xaxis: buildAxis("", { tickformat: ".0%", range: [0, 1.15 * Math.max(...ends, 0.01)] }),
    yaxis: buildAxis("", { tickvals: y, ticktext, range: [y.length - 0.5, -0.5], showgrid: false }),
    margin: { l: 16 + CHARACTER_WIDTH * longestLabel, r: 24, t: 12, b: 30 },
    bargap: 0.35,
    showlegend: false,
  });
}

/** Numbers get a line in a band, and other values get points with error bars. */
function plotMarginal(id, { marginal: { value: values, score, low, high }, log }, scoreRange) {
  const isNumeric = values.every(isNumber) && values.length > 1;
  const x = isNumeric ? values : [...values.keys()];
  const text = values.map((value, index) => {
    const interval = `${formatScore(low[index])} to ${formatScore(high[index])}`;
    return `${formatLabel(formatParam(value))}: ${formatScore(score[index])} (${interval})`;
  });
  const estimate = { x, y: score, text, hoverinfo: "text", marker: { color: PRIMARY_COLOR } };
  const band = {
    x: [...x, ...x.toReversed()],
    y: [...high, ...low.toReversed()],
    mode: "none",
    fill: "toself",
    fillcolor: "rgba(11, 110, 138, 0.16)",
    hoverinfo: "skip",
  };
  const errorBars = buildErrorBars(score, low, high, PRIMARY_COLOR);
  const traces = isNumeric
    ? [band, { ...estimate, mode: values.length > 8 ? "lines" : "lines+markers" }]
    : [{ ...estimate, mode: "markers", error_y: errorBars }];
  const [min, max] = [Math.min(...x), Math.max(...x)];
  const allTicks = isNumeric ? computeTicks(min, max, log, x.every(Number.isInteger)) : x;
  const stride = isNumeric ? Math.ceil(allTicks.length / (log ? 3 : 5)) : 1;
  const tickvals = allTicks.filter((_, index) => index % stride === 0);
  const formatTick = (tick) => formatLabel(formatParam(isNumeric ? tick : values[tick]), 14);
  return plotChart(id, traces, {
    xaxis: buildAxis("", {
      tickvals,
      ticktext: tickvals.map(formatTick),
      ...(isNumeric ? { type: log ? "log" : "linear" } : { range: [-0.5, x.length - 0.5] }),
    }),
    yaxis: buildAxis("", { range: scoreRange }),
    margin: { l: 48, r: 24, t: 6, b: 30 },
    showlegend: false,
  });
}

/** All charts share one score range, so that their slopes can be compared. */
function drawMarginals() {
  const scores = payload.effects
    .flatMap(({ marginal }) => (marginal ? [marginal.score, marginal.low, marginal.high] : []))
    .flat()
    .filter(isNumber);
  const [min, max] = [Math.min(...scores), Math.max(...scores)];
  const padding = 0.06 * (max - min) || 0.01;
  return Promise.all(
    payload.effects.map(
      (effect, index) =>
        effect.marginal &&
        plotMarginal(`marginal-${index}`, effect, [min - padding, max + padding]),
    ),
  );
}
