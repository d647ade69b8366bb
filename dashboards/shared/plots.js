const GRAY = "#b4c0ca";
const PRIMARY_COLOR = "#0b6e8a";
const PALETTE = [
  "#12966f",
  "#e07b18",
  "#7a4fc4",
  "#d23c6b",
  "#2f7de1",
  "#8a6d1f",
  "#17a5b5",
  "#444f59",
];
const touchScreen = matchMedia("(pointer: coarse)");

/** Beyond PALETTE, hues are spaced by the golden angle, so that no two indices share a color. */
const getColor = (index) => PALETTE[index] ?? `hsl(${(index * 137.5) % 360}, 60%, 42%)`;

/** Escapes `text`, because Plotly parses tags, entities and %{fields} in labels. */
const escapeLabel = (text) =>
  String(text).replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);
const formatLabel = (text, maxLength = narrowViewport.matches ? 16 : 24) =>
  escapeLabel(truncateText(String(text), maxLength));

function buildAxis(title, options = {}) {
  const text = formatLabel(title, narrowViewport.matches ? 36 : 50);
  return {
    ...(text && { title: { text, standoff: 8, font: { size: 12 } } }),
    gridcolor: "#edf1f4",
    zeroline: false,
    automargin: true,
    ...options,
  };
}

/** Returns Plotly error bars from each of `values` to its `lows` and `highs`, which may be null. */
function buildErrorBars(values, lows, highs, color) {
  return {
    array: values.map((value, index) => (highs[index] ?? value) - value),
    arrayminus: values.map((value, index) => value - (lows[index] ?? value)),
    color,
    thickness: 2,
    width: 4,
  };
}

// A chart's width changes with the window's, and also when a card appears beside it.
const chartObserver = new ResizeObserver((entries) => {
  for (const { target: chart } of entries) {
    if (!chart.isConnected) chartObserver.unobserve(chart);
    else if (chart.clientWidth && chart.layout?.width !== chart.clientWidth)
      Plotly.relayout(chart, { width: chart.clientWidth });
  }
});

let plotlyPromise;

/** A live page runs Plotly, which is slow to start, only after it has shown its tables. */
function loadPlotly() {
  return (plotlyPromise ??= new Promise((onload, onerror) =>
    document.head.append(createElement("script", { src: "/plotly.min.js", onload, onerror })),
  ));
}

async function plotChart(id, traces, layout) {
  if (isLive) await loadPlotly();
  // Yield to the event loop, so that layout, painting and any pending gesture finish first.
  await new Promise((resolve) => setTimeout(resolve));
  const chart = getElement(id);
  const defaults = {
    width: chart.clientWidth,
    height: chart.clientHeight,
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#3c4a56" },
    // These margins fit typical labels; when automargin must grow them, Plotly redraws the chart.
    margin: { l: narrowViewport.matches ? 52 : 64, r: 16, t: 42, b: 50 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", font: { size: 11 } },
    hovermode: "closest",
    // Any drag mode captures touch gestures, and the page could not be scrolled over the chart.
    dragmode: narrowViewport.matches || touchScreen.matches ? false : "zoom",
    // The user's zoom persists through redraws until an axis shows another quantity.
    uirevision: `${layout.xaxis.title?.text} ${layout.yaxis.title?.text}`,
  };
  chartObserver.observe(chart);
  return Plotly.react(chart, traces, { ...defaults, ...layout }, { displayModeBar: false });
}

/** Plots `rows` from top to bottom, each with a `label`, `value`, `low`, `high` and `color`. */
function plotIntervals(id, rows, title, hasZeroLine) {
  const traces = rows.map(({ value, low, high, color }, y) => ({
    x: [value],
    y: [y],
    text: [`${formatScore(value)} (${formatScore(low)} to ${formatScore(high)})`],
    hoverinfo: "text",
    mode: "markers",
    marker: { size: 10, color },
    error_x: buildErrorBars([value], [low], [high], color),
  }));
  const zeroLine = { zeroline: true, zerolinecolor: "#3c4a56", rangemode: "tozero" };
  getElement(id).style.height = `${Math.max(150, 70 + 32 * rows.length)}px`;
  return plotChart(id, traces, {
    xaxis: buildAxis(title, {
      tickangle: 0,
      nticks: narrowViewport.matches ? 4 : 6,
      ...(hasZeroLine && zeroLine),
    }),
    yaxis: buildAxis("", {
      tickvals: [...rows.keys()],
      ticktext: rows.map(({ label }) => `${label} `),
      range: [rows.length - 0.4, -0.6],
      showgrid: false,
    }),
    margin: { l: 70, r: 10, t: 6, b: 46 },
    showlegend: false,
  });
}

/** Returns a learning curve whose first value is that of epoch 1. */
function buildCurveTrace(values, name, style) {
  const x = values.map((_, index) => index + 1);
  return { x, y: values, name, hoverinfo: "name+x+y", hoverlabel: { namelength: -1 }, ...style };
}

const getHighlightStyle = (color) => ({
  mode: "lines+markers",
  marker: { size: 4 },
  line: { color, width: 2.5 },
});

function plotCurves(id, traces, metricName) {
  const tickOptions = traces.every(({ x }) => x.length < 10) ? { dtick: 1 } : {};
  return plotChart(id, traces, {
    xaxis: buildAxis("epoch", tickOptions),
    yaxis: buildAxis(metricName),
    showlegend: true,
  });
}
