// `trials` is in rank order. A field has a `key` for URLs and CSV files, a `name`, a `getValue`
// accessor for a trial, and optionally a `format` function.
let payload, trials, trialsByNumber, scoredTrials, scoreName, sign;
let paramFields, metricFields, searchedFields, objectiveFields;

const buildField = (key, name = key) => ({ key, name, getValue: (trial) => trial[key] ?? null });
const stateField = buildField("state");

/** Identifies any value by a string. Undefined, for an absent hyperparameter, is "". */
const getValueKey = (value) => JSON.stringify(value) ?? "";

function loadPayload(newPayload) {
  payload = newPayload;
  trials = payload.trials;
  for (const trial of trials) for (const index of trial.absent ?? []) delete trial.settings[index];
  trialsByNumber = new Map(trials.map((trial) => [trial.number, trial]));
  scoredTrials = trials.filter((trial) => trial.score !== null);
  scoreName = payload.metrics[0];
  sign = payload.direction === "max" ? 1 : -1;
  paramFields = payload.settings.map((name, index) => ({
    key: `params.${name}`,
    name,
    getValue: (trial) => trial.settings[index],
    format: formatParam,
  }));
  metricFields = payload.metrics.map((name, index) => ({
    key: `metrics.${name}`,
    name,
    getValue: (trial) => (index === 0 ? trial.score : trial.metrics[index]),
    format: formatScore,
  }));
  searchedFields = payload.searched.map((name) => paramFields[payload.settings.indexOf(name)]);
  objectiveFields = metricFields.filter(({ name }) => new Map(payload.objectives).has(name));
}

/** The color index of every trial that has been selected, so that it can get it back. */
const rememberedColors = new Map();

/** Returns the selected trials' numbers, in selection order, mapped to their color indices. */
function getTrialSelection() {
  const parseList = (name) => (viewState.get(name)?.match(/\d+/g) ?? []).map(Number);
  const colors = parseList("colors");
  // Until the user changes the selection, it follows the best trial of a running search.
  const numbers = viewState.has("select") ? parseList("select") : [payload.best, payload.baseline];
  const selection = new Map();
  numbers.forEach((number, index) => {
    if (trialsByNumber.has(number) && !selection.has(number))
      selection.set(number, colors[index] ?? index);
  });
  return selection;
}

const getSelectedTrials = () =>
  [...getTrialSelection().keys()].map((key) => trialsByNumber.get(key));
const getTrialColor = (trial) => getColor(getTrialSelection().get(trial.number));

function setSelection(selection) {
  for (const [number, colorIndex] of getTrialSelection()) rememberedColors.set(number, colorIndex);
  const [select, colors] = [selection.keys(), selection.values()].map((items) => [...items]);
  updateViewState({ select: select.join("-"), colors: colors.join("-") || null });
}

/** Prefers the trial's earlier color, then one that no other trial has had, then any free one. */
function chooseColorIndex(number, selection) {
  const [inUse, everUsed] = [selection, rememberedColors].map((map) => new Set(map.values()));
  const candidates = [
    rememberedColors.get(number),
    ...[...PALETTE.keys()].filter((index) => !everUsed.has(index)),
    ...Array(selection.size + 1).keys(),
  ];
  return candidates.find((index) => index !== undefined && !inUse.has(index));
}

function toggleSelection(number) {
  const selection = getTrialSelection();
  if (!selection.delete(number)) selection.set(number, chooseColorIndex(number, selection));
  setSelection(selection);
}

function getRoles(trial) {
  const roles = {
    best: trial.number === payload.best,
    baseline: trial.number === payload.baseline,
  };
  return Object.keys(roles).filter((role) => roles[role]);
}

const getLabel = (trial) => [`#${trial.number}`, ...getRoles(trial)].join(" ");

/** Returns why `trial` ended early, or null. */
function explainOutcome({ state, error, pruning, epochs, score }) {
  if (state !== "pruned") return error;
  const start = `Pruned after epoch ${pruning?.epoch ?? epochs}`;
  if (!pruning)
    return `${start}, with a best ${scoreName} of ${formatScore(score)}. The cut-off was not recorded.`;
  const result = `${start}, with ${scoreName} ${formatScore(pruning.score)}`;
  const others = `${formatValue(pruning.trial_count)} trial${pruning.trial_count === 1 ? "" : "s"}`;
  const cutoff = isMissing(pruning.cutoff) ? "" : ` The cut-off was ${formatScore(pruning.cutoff)}.`;
  return `${result}, among ${others}: ${pruning.reason}.${cutoff}`;
}

/** Keeps every nth trial, up to `maxCount`, to limit overplotting and rendering time. */
function subsampleTrials(id, candidates, maxCount) {
  const stride = Math.ceil(candidates.length / maxCount);
  getElement(`${id}-card`).querySelector(".subsample-note").textContent =
    stride > 1 ? `One trial in ${stride} is drawn.` : "";
  return candidates.filter((_, index) => index % stride === 0);
}
