function plotSweep(id, { title, charted, rows }) {
  const isNumeric = rows.every(({ label }) => Number.isFinite(Number(label)));
  const x = rows.map(({ label }, index) => (isNumeric ? Number(label) : index));
  const traces = charted.map((metric) => ({
    x,
    y: rows.map(({ metrics }) => metrics[metric].mean),
    error_y: { array: rows.map(({ metrics }) => metrics[metric].std ?? 0), thickness: 1.2 },
    name: escapeLabel(metric),
    mode: isNumeric ? "lines+markers" : "markers",
    marker: { size: 8 },
  }));
  const ticktext = rows.map(({ label }) => escapeLabel(label));
  const range = isNumeric ? {} : { range: [-0.5, rows.length - 0.5] };
  return plotChart(id, traces, {
    xaxis: buildAxis(title, { tickvals: x, ticktext, ...range }),
    yaxis: buildAxis("test score"),
    colorway: PALETTE,
    showlegend: true,
  });
}

function plotReliability(id, curves) {
  if (!curves.length) return;
  const maxRowCount = Math.max(...curves.flatMap(({ rows }) => rows));
  const traces = curves.map(({ label, rows, confidence, accuracy }) => ({
    x: confidence,
    y: accuracy,
    text: rows.map((count) => `${formatValue(count)} rows`),
    name: escapeLabel(label),
    mode: "lines+markers",
    line: { width: 1.5 },
    marker: { size: rows.map((count) => 4 + 12 * Math.sqrt(count / maxRowCount)) },
  }));
  const line = { color: GRAY, dash: "dash", width: 1.5 };
  const range = [0, 1.04];
  showCard(id);
  return plotChart(id, traces, {
    xaxis: buildAxis("confidence", { range }),
    yaxis: buildAxis("accuracy", { range }),
    shapes: [{ type: "line", x0: 0, y0: 0, x1: 1, y1: 1, line, layer: "below" }],
    colorway: PALETTE,
    ...(!narrowViewport.matches && { legend: { font: { size: 11 } } }),
    showlegend: true,
  });
}

function drawAblations() {
  const promises = payload.ablations.flatMap(({ tables, reliability, confusions }, number) => {
    const key = `ablation-${number}`;
    return [
      ...tables.map(
        (table, index) => table.charted.length && plotSweep(`${key}-sweep-${index}`, table),
      ),
      plotReliability(`${key}-reliability`, reliability),
      ...confusions.map((matrix, index) => plotConfusion(`${key}-confusion-${index}`, matrix)),
    ];
  });
  return Promise.all(promises);
}
