/** Returns ticks in [`min`, `max`], spaced by 1, 2 or 5 times a power of ten. */
function computeTicks(min, max, logarithmic, isInteger) {
  if (logarithmic && max >= 10 * min) {
    const exponents = computeTicks(Math.floor(Math.log10(min)), Math.log10(max) + 1, false, true);
    const multiples = max >= 1000 * min ? [1] : [1, 2, 5];
    return exponents
      .flatMap((exponent) => multiples.map((multiplier) => multiplier * 10 ** exponent))
      .filter((tick) => min <= tick && tick <= max);
  }
  const minStep = Math.max((max - min) / 7, isInteger ? 1 : 0);
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  const step = magnitude * [1, 2, 5, 10].find((multiplier) => multiplier * magnitude >= minStep);
  const first = Math.ceil(min / step);
  return Array.from(
    { length: Math.floor(max / step) - first + 1 },
    (_, index) => (first + index) * step,
  );
}

/** Returns the distinct values of `field` in `rows`, sorted. Lists and mappings are equal by value. */
function getDistinctValues(field, rows) {
  const entries = rows
    .map(field.getValue)
    .map((value) => [isNumber(value) ? value : getValueKey(value), value]);
  return [...new Map(entries).values()].sort(compareValues);
}

const getScale = (field) => (field.scale ??= buildScale(field));

/** Maps the values of `field` to [0, 1] on a categorical, linear or log scale, with ticks.
 *
 * `categories` are the values that have positions of their own. If there is a continuous range, it
 * starts at position `offset`, and `invert` maps a position in it back to a number.
 */
function buildScale(field) {
  const values = getDistinctValues(field, scoredTrials);
  const numbers = values.filter(isNumber);
  const isParam = paramFields.includes(field);
  const isContinuous = numbers.length > (isParam ? 6 : 1);
  const categories = isContinuous ? values.slice(numbers.length) : values;
  const indices = new Map(categories.map((value, index) => [getValueKey(value), index]));
  const getIndex = (value) => indices.get(getValueKey(value));
  if (!isContinuous) {
    const stride = Math.ceil(values.length / 12);
    return {
      categories,
      normalize: (value) => (values.length > 1 ? getIndex(value) / (values.length - 1) : 0.5),
      ticks: values.filter((_, index) => index % stride === 0),
    };
  }
  const offset = categories.length / (categories.length + 8);
  const [min, max] = [numbers[0], numbers.at(-1)];
  const logarithmic = isParam && min > 0 && payload.logarithmic.includes(field.name);
  const [transform, inverse] = logarithmic ? [Math.log, Math.exp] : [Number, Number];
  const slope = (1 - offset) / (transform(max) - transform(min));
  const isInteger = numbers.every(Number.isInteger);
  return {
    categories,
    offset,
    isInteger,
    normalize: (value) =>
      isNumber(value)
        ? offset + slope * (transform(value) - transform(min))
        : (offset * getIndex(value)) / categories.length,
    invert: (position) => inverse(transform(min) + (position - offset) / slope),
    ticks: [...categories, ...computeTicks(min, max, logarithmic, isInteger)],
  };
}
