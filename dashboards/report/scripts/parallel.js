// Plain SVG: Plotly's parcoords trace needs WebGL, which remote desktops often lack, and neither
// highlights single lines nor lets a touch scroll the page.
const SHADES = ["#d5dfe6", "#b9cedb", "#8fb6ca", "#5595b2", "#0b5f7d"];
const MAX_LINES = 500;
const MIN_AXIS_SPACING = 76;
const CHARACTER_WIDTH = 6.5;
const MIN_DRAG_PIXELS = 4;

function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Axes are vertical and side by side, or else horizontal and stacked: if `width` is too small, or
 * on a touch screen, where a vertical swipe must scroll the page.
 *
 * `getPoint` maps an axis index and a position in [0, 1] to pixels, and `locate` is its inverse.
 */
function buildGeometry(axisCount, width) {
  const isStacked =
    narrowViewport.matches || touchScreen.matches || width / axisCount < MIN_AXIS_SPACING;
  const lastLabelWidth = Math.min(width / axisCount, 130);
  const spacing = isStacked ? 72 : (width - lastLabelWidth) / (axisCount - 1);
  const [first, start, length] = isStacked ? [30, 14, width - 28] : [14, 312, -278];
  const orient = (across, along) => (isStacked ? [along, across] : [across, along]);
  return {
    isStacked,
    getLabelWidth: (index) => (index === axisCount - 1 ? lastLabelWidth - 8 : spacing),
    length: Math.abs(length),
    height: isStacked ? spacing * axisCount - 10 : 330,
    getPoint: (index, position) => orient(first + index * spacing, start + position * length),
    locate(x, y) {
      const [across, along] = orient(x, y);
      const index = Math.round((across - first) / spacing - (isStacked ? 0 : 0.2));
      const position = (along - start) / length;
      return { index: Math.max(0, Math.min(index, axisCount - 1)), position };
    },
  };
}

const formatPath = (points) => `M${points.map((point) => point.map(Math.round)).join("L")}`;

function createBrush({ getPoint }, index, low, high) {
  const clamp = (position) => Math.max(-0.02, Math.min(position, 1.02));
  const d = formatPath([low, high].map((position) => getPoint(index, clamp(position))));
  return createSvgElement("path", { class: "brush", d });
}

/** Returns the [low, high] positions on the axis of `field` that its filter accepts. */
function getFilterSpans(field) {
  const [filter, { categories, normalize, invert, offset }] = [getFilter(field), getScale(field)];
  if (!filter) return [];
  const spans = categories
    .filter(filter.accepts)
    .map((value) => [normalize(value) - 0.03, normalize(value) + 0.03]);
  if (!invert || !filter.hasRange || filter.min > filter.max) return spans;
  const [low, high] = [normalize(filter.min), normalize(filter.max)];
  return [...spans, [low > offset ? low : offset, Number.isNaN(filter.max) ? 1 : high || 0]];
}

function createAxis(geometry, field, index) {
  const { isStacked, length, getPoint } = geometry;
  const labelWidth = geometry.getLabelWidth(index);
  const { ticks, normalize } = getScale(field);
  const createText = (text, maxWidth, attributes) => {
    const label = truncateText(text, Math.floor(maxWidth / CHARACTER_WIDTH));
    return createSvgElement("text", attributes, label, createSvgElement("title", {}, text));
  };
  const shownTicks = ticks.filter((_, rank) => !isStacked || ticks.length <= 6 || rank % 2 === 0);
  const tickNodes = shownTicks.flatMap((value) => {
    const position = normalize(value);
    const [x, y] = getPoint(index, position);
    const anchor = position < 0.06 ? "start" : position > 0.94 ? "end" : "middle";
    const label = isStacked
      ? createText(formatParam(value), length / shownTicks.length, {
          x,
          y: y + 18,
          "text-anchor": anchor,
        })
      : createText(formatParam(value), labelWidth - 20, { x: x + 9, y: y + 4 });
    return [createSvgElement("circle", { cx: x, cy: y, r: 2 }), label];
  });
  const [x, y] = getPoint(index, isStacked ? 0 : 1);
  const titlePosition = isStacked ? { x, y: y - 12 } : { x: x - 8, y: y - 18 };
  return createSvgElement(
    "g",
    { class: `axis${getFilter(field) ? " filtered" : ""}`, "data-key": field.key },
    createSvgElement("path", {
      class: "rule",
      d: formatPath([0, 1].map((p) => getPoint(index, p))),
    }),
    ...getFilterSpans(field).map((span) => createBrush(geometry, index, ...span)),
    ...tickNodes,
    createText(field.name, isStacked ? length : labelWidth - 6, {
      class: "title",
      ...titlePosition,
    }),
  );
}

/** Filters `field` to the positions from `low` to `high`. A range past an end is open there. */
function filterByPositions(field, low, high) {
  const { categories, normalize, invert, offset, isInteger } = getScale(field);
  const values = categories.filter((value) => low <= normalize(value) && normalize(value) <= high);
  const numbers = values.filter(isNumber);
  const only = values.filter((value) => !isNumber(value)).map(getValueKey);
  if (!invert || high < offset)
    return setFilter(field, { min: numbers[0], max: numbers.at(-1), only });
  const getBound = (position, roundInteger) =>
    isInteger ? roundInteger(invert(position)) : Number(invert(position).toPrecision(4));
  const max = high < 1 ? getBound(high, Math.floor) : null;
  // With no bound at all, the numbers would be excluded instead of accepted.
  const min = low > offset || (max === null && only.length) ? getBound(low, Math.ceil) : null;
  setFilter(field, { min, max, only });
}

/** A drag filters the one axis nearest to its start. A click removes that axis's filter. */
function bindBrushing(svg, geometry, fields) {
  const locate = ({ clientX, clientY }) => {
    const { left, top } = svg.getBoundingClientRect();
    return geometry.locate(clientX - left, clientY - top);
  };
  svg.onpointerdown = (downEvent) => {
    if (downEvent.button) return;
    const { index, position } = locate(downEvent);
    const getSpan = (event) => [position, locate(event).position].sort(compareValues);
    const preview = svg.appendChild(createSvgElement("g", {}));
    const endDrag = () => {
      svg.onpointermove = svg.onpointerup = null;
      preview.remove();
    };
    svg.setPointerCapture(downEvent.pointerId);
    svg.onpointercancel = endDrag;
    svg.onpointermove = (event) =>
      preview.replaceChildren(createBrush(geometry, index, ...getSpan(event)));
    svg.onpointerup = (event) => {
      const [low, high] = getSpan(event);
      endDrag();
      if ((high - low) * geometry.length < MIN_DRAG_PIXELS) setFilter(fields[index]);
      else filterByPositions(fields[index], low, high);
    };
  };
}

function drawParallel() {
  if (!scoredTrials.length || !searchedFields.length) return;
  showCard("parallel");
  const fields = [...searchedFields, ...objectiveFields.toReversed()];
  const width = getElement("parallel").clientWidth;
  const geometry = buildGeometry(fields.length, width);
  const createLine = (trial, attributes) => {
    const points = fields.map((field, index) =>
      geometry.getPoint(index, getScale(field).normalize(field.getValue(trial))),
    );
    return createSvgElement("path", { d: formatPath(points), ...attributes });
  };
  const matching = applyFilters(scoredTrials).toSorted((a, b) => sign * (b.score - a.score));
  const members = subsampleTrials("parallel", matching, MAX_LINES).reverse();
  const lines = members.map((trial, index) => {
    const stroke = SHADES[Math.ceil(((index + 1) * SHADES.length) / members.length) - 1];
    return createLine(trial, { stroke });
  });
  const selected = getSelectedTrials().filter((trial) => trial.score !== null);
  const svg = createSvgElement(
    "svg",
    { width, height: geometry.height },
    createSvgElement("g", { class: "lines", opacity: members.length > 100 ? 0.5 : 0.9 }, ...lines),
    ...selected.map((trial) =>
      createLine(trial, { class: "selected", stroke: getTrialColor(trial) }),
    ),
    ...fields.map((field, index) => createAxis(geometry, field, index)),
  );
  bindBrushing(svg, geometry, fields);
  const legend = selected.map((trial) =>
    createElement("li", { style: `--color: ${getTrialColor(trial)}` }, getLabel(trial)),
  );
  getElement("parallel").replaceChildren(createElement("ul", { className: "key" }, ...legend), svg);
  getElement("parallel-count").textContent = hasFilters()
    ? `${formatValue(matching.length)} of ${formatValue(scoredTrials.length)} scored trials`
    : "";
}

// The window's resize event misses a scroll bar that appears as the page grows.
new ResizeObserver(([{ target }]) => {
  const svg = target.querySelector("svg");
  if (svg && svg.width.baseVal.value !== target.clientWidth) requestAnimationFrame(drawParallel);
}).observe(getElement("parallel"));
