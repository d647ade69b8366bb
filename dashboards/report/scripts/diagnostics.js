const getClassChartHeight = (classCount) => Math.max(330, 170 + 24 * Math.min(classCount, 40));

function drawConfusion() {
  if (!payload.winner?.confusion) return;
  return plotConfusion("confusion", payload.winner.confusion);
}

function plotConfusion(id, { classes, counts }) {
  // Normalize each row (true class), so that rare classes are as visible as frequent ones.
  const z = counts.map((row) =>
    row.map((count) => count / (row.reduce((sum, value) => sum + value) || 1)),
  );
  const ticks = {
    tickvals: [...classes.keys()],
    ticktext: classes.map((name) => formatLabel(name, 24)),
    showgrid: false,
  };
  const text = counts.map((row) => row.map((count) => count || ""));
  const heatmap = {
    type: "heatmap",
    z,
    zmin: 0,
    zmax: 1,
    text,
    texttemplate: "%{text}",
    xgap: 2,
    ygap: 2,
  };
  // The card scrolls sideways when it is too narrow for the labels and a count in each cell.
  Object.assign(getElement(id).style, {
    height: `${getClassChartHeight(classes.length)}px`,
    minWidth: `${170 + 22 * Math.min(classes.length, 40)}px`,
  });
  showCard(id);
  return plotChart(
    id,
    [
      {
        ...heatmap,
        colorscale: [
          [0, "#f3f7f9"],
          [1, PRIMARY_COLOR],
        ],
        showscale: false,
        hoverinfo: "skip",
      },
    ],
    {
      xaxis: buildAxis("predicted", ticks),
      yaxis: buildAxis("true", { ...ticks, autorange: "reversed" }),
      margin: { r: 16, t: 12, b: 54 },
    },
  );
}

function drawPrecision() {
  if (!payload.winner?.curves.length) return;
  const traces = payload.winner.curves.map(([name, { precision, recall }], index) => ({
    x: recall,
    y: precision,
    name: formatLabel(name, 24),
    mode: "lines",
    line: { dash: ["solid", "dot", "dash"][Math.floor(index / PALETTE.length) % 3] },
  }));
  const range = [-0.02, 1.02];
  // In a narrow viewport, the legend is above the plot instead of beside it.
  const isNarrow = narrowViewport.matches;
  const height = isNarrow ? 330 + 20 * traces.length : getClassChartHeight(traces.length);
  const legendAbove = { orientation: "h", x: 0, y: 1, yanchor: "bottom" };
  getElement("precision").style.height = `${height}px`;
  showCard("precision");
  return plotChart("precision", traces, {
    xaxis: buildAxis("recall", { range }),
    yaxis: buildAxis("precision", { range }),
    colorway: PALETTE,
    legend: { font: { size: 11 }, ...(isNarrow && { ...legendAbove, maxheight: 0.7 }) },
    showlegend: true,
  });
}
