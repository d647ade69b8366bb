// Renders panels with Grafana's packages. Reads a JSON array from stdin and writes one to stdout.
const { JSDOM } = require("jsdom");
const { readFileSync } = require("node:fs");

const { window } = new JSDOM("", { url: "http://127.0.0.1/", pretendToBeVisual: true });
window.matchMedia = () => ({ matches: false, addListener() {}, addEventListener() {} });
window.IntersectionObserver = class {
  observe() {}
};
for (const name of [
  ...Object.getOwnPropertyNames(window).filter((entry) => !(entry in globalThis)),
  "Event",
  "CustomEvent",
]) {
  Object.defineProperty(globalThis, name, {
    value: window[name],
    configurable: true,
    writable: true,
  });
}
require.extensions[".css"] = () => {};

const grafanaData = require("@grafana/data");
const scenes = require("@grafana/scenes");
const { SqlDatasource } = require("@grafana/sql");
const { lastValueFrom } = require("rxjs");

const transformers = new Map(
  Object.values(grafanaData.standardTransformers).map((entry) => [entry.id, entry]),
);
grafanaData.standardTransformersRegistry.setInit(() =>
  [...transformers].map(([id, entry]) => ({
    id,
    name: id,
    transformation: () => Promise.resolve(entry),
  })),
);

class Postgres extends SqlDatasource {
  getDB() {}
  // Reimplemented here: getQueryModel is in the PostgreSQL plugin, which is not on npm.
  getQueryModel() {
    return { quoteLiteral: (value) => `'${value.replace(/'/g, "''")}'` };
  }
}
const postgres = new Postgres({ name: "postgres", uid: "tidetune", jsonData: {}, meta: {} }, {});

/** Replaces the Grafana application's field option registry with pass-through options. */
function buildOptionRegistry({ defaults, overrides }) {
  const overriddenIds = overrides.flatMap(({ properties }) => properties.map(({ id }) => id));
  const ids = new Set([...Object.keys(defaults).filter((id) => id !== "custom"), ...overriddenIds]);
  return new grafanaData.FieldConfigOptionsRegistry(() =>
    [...ids].map((id) => ({
      id,
      name: id,
      path: id.replace("custom.", ""),
      isCustom: id.startsWith("custom."),
      process: (value) => value,
      shouldApply: () => true,
    })),
  );
}

function buildScene(variables) {
  const sceneVariables = variables.map(({ name, value, text, multi, includeAll }) => {
    const options = [value].flat().map((entry) => ({ value: entry, label: text }));
    const selection = includeAll && options.length > 1 ? ["$__all"] : value;
    return new scenes.CustomVariable({
      name,
      value: selection,
      text,
      isMulti: multi,
      includeAll,
      options,
    });
  });
  return new scenes.EmbeddedScene({
    $variables: new scenes.SceneVariableSet({ variables: sceneVariables }),
    body: new scenes.SceneCanvasText({ text: "" }),
  });
}

async function renderPanel({ panel, variables, frames }) {
  const scene = buildScene(variables);
  const interpolateText = (text, scoped, format) =>
    scenes.sceneGraph.interpolate(scene, text, scoped, format);
  const transformations = panel.transformations ?? [];
  // get() throws on an unknown transformation ID, which transformDataFrame would silently skip.
  transformations.forEach(({ id }) => grafanaData.standardTransformersRegistry.get(id));
  const transformed = await lastValueFrom(
    grafanaData.transformDataFrame(transformations, frames.map(grafanaData.createDataFrame)),
  );
  const styledFrames = grafanaData.applyFieldOverrides({
    data: transformed,
    fieldConfig: panel.fieldConfig,
    fieldConfigRegistry: buildOptionRegistry(panel.fieldConfig),
    replaceVariables: interpolateText,
    theme: grafanaData.createTheme(),
    timeZone: "utc",
  });
  const serializeField = (field, frame) => ({
    name: field.name,
    heading: grafanaData.getFieldDisplayName(field, frame, styledFrames),
    type: field.type,
    custom: field.config.custom ?? {},
    values: field.values,
    texts: field.values.map((value) => grafanaData.formattedValueToString(field.display(value))),
    colors: field.values.map((value) => field.display(value).color),
    links: field.values.flatMap((_, valueRowIndex) =>
      field.getLinks({ valueRowIndex }).map(({ href }) => href),
    ),
  });
  const overrides = panel.fieldConfig.overrides.filter(({ matcher }) => matcher.id !== "byType");
  const matchesAnyField = ({ matcher }) => {
    const matchesField = grafanaData.fieldMatchers.get(matcher.id).get(matcher.options);
    return styledFrames.some((frame) =>
      frame.fields.some((field) => matchesField(field, frame, styledFrames)),
    );
  };
  return {
    title: interpolateText(panel.title, undefined, "text"),
    sql: panel.targets.map(({ rawSql }) =>
      interpolateText(rawSql, undefined, postgres.interpolateVariable),
    ),
    frames: styledFrames.map((frame) => frame.fields.map((field) => serializeField(field, frame))),
    unmatchedOverrides: overrides
      .filter((entry) => !matchesAnyField(entry))
      .map(({ matcher }) => matcher.options),
  };
}

Promise.all(JSON.parse(readFileSync(0, "utf8")).map(renderPanel)).then((results) =>
  process.stdout.write(JSON.stringify(results), () => process.exit()),
);
