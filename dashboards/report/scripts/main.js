/** Browsers deny clipboard access to a page on plain HTTP, so the text is selected instead. */
async function copyYaml() {
  const [yaml, status] = [getElement("yaml"), getElement("copy-status")];
  try {
    await navigator.clipboard.writeText(yaml.textContent);
    status.textContent = "Copied.";
  } catch {
    yaml.closest("details").open = true;
    getSelection().selectAllChildren(yaml);
    status.textContent = "The browser denied clipboard access. Copy the selected text.";
  }
}

document.addEventListener("click", ({ target }) => target.id === "copy-yaml" && copyYaml());

const SELECTION_KEYS = ["select", "colors"];
const VIEWS = [
  [drawFilterControls],
  [syncFilterControls, ...FILTER_KEYS],
  [drawLeaderboard, "sort", "order", "page", ...FILTER_KEYS],
  [markSelectedRows, ...SELECTION_KEYS],
  [drawComparison, ...SELECTION_KEYS],
  [drawIntervals],
  [drawParallel, ...SELECTION_KEYS, ...FILTER_KEYS],
  [drawCurves, "curve-metric", ...SELECTION_KEYS],
  [drawImportances],
  [drawMarginals],
  [drawParamChart, "param-name", ...SELECTION_KEYS],
  [drawProgress, ...SELECTION_KEYS],
  [drawParetoFront, "front-metric", ...SELECTION_KEYS],
  [drawConfusion],
  [drawPrecision],
  [drawAblations],
];
