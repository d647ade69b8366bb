/** A live page fetches the details of a trial when it is first selected. */
function fetchSelectedDetails() {
  const fetchDetails = async (trial) => {
    const query = new URLSearchParams({ search: payload.name, number: trial.number });
    const response = await fetch(`/trial?${query}`).catch(() => null);
    if (response?.ok) Object.assign(trial, await response.json());
    else trial.request = null;
  };
  const incomplete = getSelectedTrials().filter((trial) => isLive && !trial.results);
  return Promise.all(incomplete.map((trial) => (trial.request ??= fetchDetails(trial))));
}

/** Returns one field for each name that a `selected` trial has in its `results[group]`. */
function buildResultFields(selected, group) {
  const results = new Map(selected.map((trial) => [trial, new Map(trial.results?.[group])]));
  const entries = [...results.values()].flatMap((values) => [...values]);
  const getMetricName = (name) => name.split(": ").at(-1);
  const isFraction = ([, value]) => !Number.isInteger(value ?? 0);
  const scoreNames = new Set(entries.filter(isFraction).map(([name]) => getMetricName(name)));
  return [...new Map(entries).keys()].map((name) => ({
    name,
    getValue: (trial) => results.get(trial).get(name),
    format: scoreNames.has(getMetricName(name)) ? formatScore : formatValue,
  }));
}

const MAX_OPEN_ROWS_IF_NARROW = 16;
const openGroups = new Map();

/** In a narrow viewport, a long group starts collapsed, because the table has no scroll area. */
function createGroup(title, rows, columnCount) {
  const isOpenByDefault = !narrowViewport.matches || rows.length <= MAX_OPEN_ROWS_IF_NARROW;
  const details = createElement(
    "details",
    {
      open: openGroups.get(title) ?? isOpenByDefault,
      ontoggle: () => openGroups.set(title, details.open),
    },
    createElement("summary", { id: `group-${title}` }, title),
  );
  const heading = createElement("th", { className: "group", colSpan: columnCount }, details);
  return createElement("tbody", {}, createElement("tr", {}, heading), ...rows);
}

function getComparisonFields(selected) {
  const runFields = [
    stateField,
    ...(hasSeveralEpochs() ? [buildField("best_epoch", "best epoch"), buildField("epochs")] : []),
    buildField("seconds"),
    buildField("checkpoint"),
  ];
  const dropEmptyFields = (fields) =>
    fields.filter(({ getValue }) => !selected.map(getValue).every(isMissing));
  const differs = (field) => getDistinctValues(field, selected).length > 1;
  return [
    ["Ended early", dropEmptyFields([{ name: "reason", getValue: explainOutcome }])],
    selected.length > 1
      ? ["Differing hyperparameters", paramFields.filter(differs)]
      : ["Hyperparameters", paramFields],
    ["Validation metrics", dropEmptyFields(metricFields)],
    ["Per class, on the validation data", buildResultFields(selected, "validation_classes")],
    ["Test metrics", dropEmptyFields(buildResultFields(selected, "test_metrics"))],
    ["Per class, on the test split", buildResultFields(selected, "test_classes")],
    ["Run", dropEmptyFields(runFields)],
  ].filter(([, fields]) => fields.length);
}

function describeSelection(selected) {
  if (!selected.length) return "Select trials in the leaderboard to compare them.";
  const labels = selected.filter((trial) => !trial.results).map(getLabel);
  if (!labels.length) return "One column per trial, in selection order.";
  return isLive
    ? `Per-class results and curves could not be loaded: ${labels.join(", ")}.`
    : `Below rank ${payload.detailed}, this file has no per-class results and only the score's curve: ${labels.join(", ")}.`;
}

async function drawComparison() {
  if (!trials.length) return;
  showCard("comparison");
  await fetchSelectedDetails();
  const selected = getSelectedTrials();
  getElement("comparison-note").textContent = describeSelection(selected);
  getElement("clear-selection").onclick = () => setSelection(new Map());
  if (!selected.length) return getElement("comparison").replaceChildren();

  const createHeading = (trial) =>
    createElement("th", { scope: "col", style: `color: ${getTrialColor(trial)}` }, getLabel(trial));
  const createRow = ({ name, getValue, format = formatValue }) =>
    createElement(
      "tr",
      {},
      createElement("th", { scope: "row" }, name),
      ...selected.map((trial) => createElement("td", {}, format(getValue(trial)))),
    );
  const groups = getComparisonFields(selected).map(([title, fields]) =>
    createGroup(title, fields.map(createRow), selected.length + 1),
  );
  const headings = createElement("tr", {}, createElement("th"), ...selected.map(createHeading));
  replaceContent(getElement("comparison"), createElement("thead", {}, headings), ...groups);
}

function buildCutoffTrace(trial) {
  const { epoch, cutoff } = trial.pruning;
  return {
    x: [epoch],
    y: [cutoff],
    name: `#${trial.number} cut-off`,
    mode: "markers",
    marker: { symbol: "line-ew", size: 16, line: { color: getTrialColor(trial), width: 3 } },
  };
}

async function drawCurves() {
  if (!hasSeveralEpochs()) return;
  await fetchSelectedDetails();
  const names = new Set(trials.flatMap(({ curves }) => curves.map(([name]) => name)));
  const fields = metricFields.filter(({ name }) => names.has(name));
  if (!fields.length) return;
  const { name } = syncDropdown("curve-metric", fields);
  const buildTrace = (trial, style) =>
    buildCurveTrace(new Map(trial.curves).get(name) ?? [], getLabel(trial), style);
  const selected = getSelectedTrials();
  const backgroundStyle = {
    mode: "lines",
    line: { color: "#d3dbe2", width: 1 },
    showlegend: false,
  };
  const traces = [
    ...trials
      .slice(0, payload.background)
      .filter((trial) => !selected.includes(trial))
      .map((trial) => buildTrace(trial, backgroundStyle)),
    ...selected.map((trial) => buildTrace(trial, getHighlightStyle(getTrialColor(trial)))),
    ...selected
      .filter((trial) => name === scoreName && !isMissing(trial.pruning?.cutoff))
      .map(buildCutoffTrace),
  ];
  showCard("curves");
  return plotCurves("curves", traces, name);
}
