-- Names with a dollar sign are filled in by views.py, from the definitions that the CLI uses.
-- Replacing a view keeps its grants, and allows new columns only at the end.
-- Migration 0002 runs this file, so it may use only the columns of revision 0001.

-- A stand-in for a name that is safe in a URL and among Grafana's macros.
CREATE OR REPLACE FUNCTION tidetune_key(name text) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
AS $$$$ SELECT CASE WHEN name ~ '^$slug\Z' THEN name ELSE '~' || md5(name) END $$$$;

-- `value` if it has the JSON type `expected`, else null. json_each raises an error on a scalar.
CREATE OR REPLACE FUNCTION tidetune_filter_type(value json, expected text) RETURNS json
LANGUAGE sql IMMUTABLE PARALLEL SAFE
AS $$$$ SELECT CASE WHEN json_typeof(value) = expected THEN value END $$$$;

CREATE OR REPLACE VIEW tidetune_report_searches AS
SELECT
    name AS search,
    tidetune_key(name) AS key,
    model,
    CASE
        WHEN state = 'running' AND heartbeat_at < date_part('epoch', now()) - $silence
        THEN 'interrupted' ELSE state
    END AS state,
    metric,
    direction,
    objectives,
    budget,
    best,
    verdict,
    confirmation ->> 'reason' AS reason,
    error,
    to_timestamp(created_at) AS created_at,
    to_timestamp(coalesce(finished_at, heartbeat_at)) AS last_active_at,
    CASE WHEN json_typeof(spec -> 'baseline') IS DISTINCT FROM 'null' THEN $baseline END AS baseline,
    data,
    fingerprint
FROM tidetune_searches;

CREATE OR REPLACE VIEW tidetune_report_trials AS
SELECT
    search,
    number,
    row_number() OVER (PARTITION BY search ORDER BY $ranking) AS rank,
    CASE
        WHEN tidetune_trials.state = 'running' AND searches.state <> 'running'
        THEN 'interrupted' ELSE tidetune_trials.state
    END AS state,
    score,
    merit,
    coalesce(number = searches.best, false) AS is_best,
    number = $baseline AND searches.baseline IS NOT NULL AS is_baseline,
    pareto,
    params,
    metrics,
    best_epoch,
    epochs,
    checkpoint,
    tidetune_trials.error,
    node,
    device,
    seconds,
    to_timestamp(started_at) AS started_at,
    to_timestamp(finished_at) AS finished_at,
    coalesce(to_timestamp(finished_at), searches.last_active_at) AS last_active_at
FROM tidetune_trials JOIN tidetune_report_searches AS searches USING (search);

CREATE OR REPLACE VIEW tidetune_report_progress AS
SELECT
    search,
    totals.finished,
    totals.failed,
    totals.seconds + (
        SELECT coalesce(sum(seconds), 0) FROM tidetune_confirmations WHERE search = searches.search
    ) AS compute_seconds,
    (
        SELECT score FROM tidetune_trials WHERE search = searches.search AND number = best
    ) AS best_score,
    (
        SELECT score FROM tidetune_trials WHERE search = searches.search AND number = baseline
    ) AS baseline_score
FROM tidetune_report_searches AS searches, LATERAL (
    SELECT
        count(*) FILTER (WHERE state IN ($finished)) AS finished,
        count(*) FILTER (WHERE state IN ('failed', 'diverged')) AS failed,
        coalesce(sum(seconds), 0) AS seconds
    FROM tidetune_trials WHERE search = searches.search
) AS totals;

-- `at` stays in seconds since 1970: converting every row would double the cost of a scan.
CREATE OR REPLACE VIEW tidetune_report_epochs AS
SELECT
    search, trial, epoch, score, metrics, seconds, wait_seconds, samples_per_second, memory_bytes,
    node, device, at
FROM tidetune_epochs;

-- A `log` range in any branch is logarithmic, and so is a list that spans two powers of ten.
CREATE OR REPLACE VIEW tidetune_report_settings AS
SELECT
    searches.name AS search,
    setting.position,
    setting.name,
    seen.is_numeric,
    coalesce(seen.is_numeric AND seen.least > 0 AND (
        entry::jsonb @? '$$[*].log ? (@ == true || @.type() == "number")'
        OR json_typeof(entry) = 'array' AND seen.most >= 100 * seen.least
    ), false) AS logarithmic,
    (searches.importances ->> setting.name)::float8 AS importance
FROM
    tidetune_searches AS searches,
    json_array_elements_text(searches.searched) WITH ORDINALITY AS setting (name, position),
    json_extract_path(searches.spec, 'space', setting.name) AS entry,
    LATERAL (
        SELECT
            coalesce(bool_and(jsonb_typeof(value) = 'number'), false) AS is_numeric,
            min(value::float8) FILTER (WHERE jsonb_typeof(value) = 'number') AS least,
            max(value::float8) FILTER (WHERE jsonb_typeof(value) = 'number') AS most
        FROM (
            SELECT params -> setting.name AS value FROM tidetune_trials
            WHERE search = searches.name OFFSET 0 -- so that each value is looked up once
        ) AS tried
        WHERE value <> 'null'
    ) AS seen;

CREATE OR REPLACE VIEW tidetune_report_finalists AS
SELECT
    name AS search,
    finalist.*,
    (confirmation ->> 'baseline_mean')::float8 AS baseline_mean,
    (confirmation ->> 'level')::float8 AS level
FROM tidetune_searches, json_to_recordset(tidetune_filter_type(confirmation -> 'finalists', 'array'))
    AS finalist (number int, mean float8, difference float8, low float8, high float8);

CREATE OR REPLACE VIEW tidetune_report_tests AS
SELECT
    search,
    number,
    metric.key AS metric,
    metric.value::float8 AS value,
    (test -> 'intervals' -> metric.key ->> 0)::float8 AS low,
    (test -> 'intervals' -> metric.key ->> 1)::float8 AS high
FROM tidetune_trials, json_each_text(test -> 'metrics') AS metric
WHERE test IS NOT NULL;

-- A task's own code supplies these, so anything but a number is shown as missing.
CREATE OR REPLACE VIEW tidetune_report_classes AS
SELECT
    search,
    number,
    class.key AS class,
    metric.key AS metric,
    tidetune_filter_type(metric.value, 'number')::text::float8 AS value
FROM
    tidetune_trials,
    json_each(tidetune_filter_type(details -> 'per_class', 'object')) AS class,
    json_each(tidetune_filter_type(class.value, 'object')) AS metric;
