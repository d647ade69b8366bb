const PAGE_SIZE = 10;
const expandedNumbers = new Set();

function createTrialCell(trial) {
  const checkbox = createElement("input", {
    type: "checkbox",
    id: `select-${trial.number}`,
    onchange: () => toggleSelection(trial.number),
  });
  const roles = trial.pareto ? [...getRoles(trial), "front"] : getRoles(trial);
  const tags = roles.map((role) => createElement("span", { className: `tag ${role}` }, role));
  return createElement("label", {}, checkbox, String(trial.number), ...tags);
}

/** The state of a trial that ended early expands to the reason. */
function createStateCell(trial) {
  const { number, state } = trial;
  const [reason, className] = [explainOutcome(trial), `state ${state}`];
  if (!reason) return createElement("span", { className }, state);
  return createElement(
    "details",
    {
      open: expandedNumbers.has(number),
      ontoggle: ({ target }) => expandedNumbers[target.open ? "add" : "delete"](number),
    },
    createElement("summary", { className, id: `reason-${number}`, title: reason }, state),
    createElement("p", { className: "outcome" }, reason),
  );
}

const hasSeveralEpochs = () => trials.some((trial) => trial.epochs > 1);

function buildLeaderboardColumns() {
  const addDivider = (fields) =>
    fields.map((field, index) => (index ? field : { ...field, className: "divided" }));
  const [score, ...otherMetrics] = metricFields;
  const getStyle = (trial) => {
    if (!trial.eligible) return "";
    const position = getScale(score).normalize(trial.score);
    return `background: rgb(18 150 111 / ${0.34 * (sign > 0 ? position : 1 - position) ** 3})`;
  };
  return [
    { ...buildField("number", "trial"), createCell: createTrialCell, className: "left" },
    buildField("rank"),
    { ...stateField, createCell: createStateCell, className: "left" },
    { ...score, getStyle, initialOrder: -sign },
    ...objectiveFields.slice(1),
    ...addDivider(searchedFields),
    ...addDivider([
      ...otherMetrics.filter((field) => !objectiveFields.includes(field)),
      ...(hasSeveralEpochs() ? [buildField("epochs")] : []),
    ]),
  ];
}

function buildCsvColumns() {
  const pruningFields = ["epoch", "score", "cutoff"].map((name) => ({
    key: `pruning.${name}`,
    getValue: (trial) => trial.pruning?.[name],
  }));
  const buildFields = (...keys) => keys.map((key) => buildField(key));
  return [
    ...buildFields("number", "rank", "state", "score"),
    ...paramFields,
    ...metricFields,
    ...buildFields("best_epoch", "epochs", "seconds"),
    ...pruningFields,
    ...buildFields("checkpoint", "error"),
  ];
}

/** Updates the rows in place, so that a checkbox keeps its focus and pointer state. */
function markSelectedRows() {
  const selection = getTrialSelection();
  for (const tableRow of getElement("leaderboard").querySelectorAll("tbody tr")) {
    const number = Number(tableRow.dataset.trial);
    const checkbox = tableRow.querySelector("input");
    checkbox.checked = tableRow.classList.toggle("selected", selection.has(number));
    checkbox.style.accentColor = checkbox.checked ? getColor(selection.get(number)) : "";
  }
}

function drawLeaderboard() {
  if (!trials.length) return;
  const columns = buildLeaderboardColumns();
  const sorting = getSorting(columns, "rank");
  const matching = sortRows(applyFilters(trials), sorting);
  const pageCount = Math.ceil(matching.length / PAGE_SIZE);
  const page = Math.max(1, Math.min(parseInt(viewState.get("page")) || 1, pageCount));
  const [start, end] = [(page - 1) * PAGE_SIZE, Math.min(page * PAGE_SIZE, matching.length)];
  const getDataset = (trial) => ({ trial: trial.number });
  drawTable("leaderboard", columns, matching.slice(start, end), sorting, getDataset);
  markSelectedRows();

  const range = `${Math.min(start + 1, end)}–${end} of ${formatValue(matching.length)}`;
  getElement("row-range").textContent = hasFilters() ? `${range} that pass the filter` : range;
  const bindPageButton = (id, targetPage) =>
    Object.assign(getElement(id), {
      disabled: targetPage < 1 || targetPage > pageCount,
      onclick: () => updateViewState({ page: targetPage }),
    });
  bindPageButton("previous", page - 1);
  bindPageButton("next", page + 1);
  getElement("download-csv").onclick = () =>
    downloadCsv(`${payload.name}-trials.csv`, buildCsvColumns(), matching);
  showCard("leaderboard");
}
