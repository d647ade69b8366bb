-- The views that require revision 0005. Replacing a view allows new columns only at the end.
-- The origins and pairs follow tidetune.analysis.comparison, and tests check that they agree.

CREATE OR REPLACE VIEW tidetune_report_annotations AS
SELECT
    name AS search,
    ARRAY(SELECT json_array_elements_text(tidetune_filter_type(tags, 'array'))) AS tags,
    note,
    effects ->> 'reason' AS importance_reason
FROM tidetune_searches;

-- A name has one row for each branch with its own range. A search without `effects` has only
-- `importances`, and so no intervals.
CREATE OR REPLACE VIEW tidetune_report_importances AS
SELECT
    searches.name AS search,
    position,
    effect ->> 'name' AS name,
    effect ->> 'condition' AS condition,
    (effect ->> 'importance')::float8 AS importance,
    (effect ->> 'low')::float8 AS low,
    (effect ->> 'high')::float8 AS high,
    coalesce((effect ->> 'log')::boolean, false) AS logarithmic,
    effect -> 'edge' ->> 'side' AS edge,
    (effect -> 'edge' -> 'suggested' ->> 0)::float8 AS suggested_low,
    (effect -> 'edge' -> 'suggested' ->> 1)::float8 AS suggested_high
FROM tidetune_searches AS searches, LATERAL (
    SELECT * FROM json_array_elements(tidetune_filter_type(effects -> 'hyperparameters', 'array'))
        WITH ORDINALITY
    UNION ALL
    SELECT json_build_object('name', key, 'importance', value), ordinality
    FROM json_each(importances) WITH ORDINALITY WHERE effects IS NULL
) AS entries (effect, position);

-- `position` joins to the importances. `point` is the 1-based index of `value` in its list.
CREATE OR REPLACE VIEW tidetune_report_marginals AS
SELECT
    name AS search,
    position,
    point,
    value::jsonb,
    score::float8,
    low::float8,
    high::float8
FROM
    tidetune_searches,
    json_array_elements(tidetune_filter_type(effects -> 'hyperparameters', 'array'))
        WITH ORDINALITY AS entries (effect, position),
    ROWS FROM (
        json_array_elements(effect -> 'marginal' -> 'value'),
        json_array_elements_text(effect -> 'marginal' -> 'score'),
        json_array_elements_text(effect -> 'marginal' -> 'low'),
        json_array_elements_text(effect -> 'marginal' -> 'high')
    ) WITH ORDINALITY AS points (value, score, low, high, point);

-- The last four columns are null for a trial that was pruned before revision 0005.
CREATE OR REPLACE VIEW tidetune_report_prunings AS
SELECT
    search,
    number,
    (pruning ->> 'epoch')::int AS epoch,
    (pruning ->> 'score')::float8 AS score,
    (pruning ->> 'cutoff')::float8 AS cutoff,
    (pruning ->> 'trial_count')::int AS trial_count,
    pruning ->> 'reason' AS reason
FROM tidetune_trials WHERE state = 'pruned';

-- The entries of `mapping`, with the keys of nested objects joined by dots.
CREATE OR REPLACE FUNCTION tidetune_flatten_object(mapping jsonb) RETURNS jsonb
LANGUAGE sql IMMUTABLE PARALLEL SAFE
AS $$
    WITH RECURSIVE entries AS (
        SELECT key, value FROM jsonb_each(mapping)
        UNION ALL
        SELECT entries.key || '.' || child.key, child.value
        FROM entries, jsonb_each(
            CASE WHEN jsonb_typeof(entries.value) = 'object' THEN entries.value END
        ) AS child
    )
    SELECT coalesce(jsonb_object_agg(key, value), '{}') FROM entries
    WHERE jsonb_typeof(value) <> 'object'
$$;

-- A hyperparameter that the space omits is fixed at its default.
CREATE OR REPLACE VIEW tidetune_report_origins AS
SELECT searches.name AS search, section, entry.key AS name, entry.value
FROM tidetune_searches AS searches, LATERAL (
    VALUES
        ('space',
            coalesce(tidetune_filter_type(origin -> 'defaults', 'object'), '{}')::jsonb
            || coalesce(tidetune_filter_type(spec -> 'space', 'object'), '{}')::jsonb),
        ('settings',
            tidetune_flatten_object(
                spec::jsonb - ARRAY['name', 'model', 'data', 'generate', 'space', 'objective']
            ) || jsonb_build_object('budget.trials', budget, 'objective', (
                SELECT string_agg(value || ' ' || key, ', ' ORDER BY ordinality)
                FROM json_each_text(objectives) WITH ORDINALITY
            ))),
        ('data',
            tidetune_flatten_object(jsonb_build_object(
                'fingerprint', left(fingerprint, 12),
                'location', coalesce(spec ->> 'data', data),
                'generate', coalesce(tidetune_filter_type(spec -> 'generate', 'object'), '{}')
            ))),
        ('code',
            jsonb_build_object('model', model) || (
                SELECT coalesce(jsonb_object_agg(key, left(value, 12)), '{}')
                FROM json_each_text(tidetune_filter_type(origin -> 'code', 'object'))
            )),
        ('versions', versions::jsonb)
) AS sections (section, entries), jsonb_each(entries) AS entry;

-- The 0.975 quantile of Student's t. Above 10 degrees of freedom, the Cornish-Fisher expansion
-- (Abramowitz and Stegun 26.7.5) has a relative error below 1e-5.
CREATE OR REPLACE FUNCTION tidetune_get_t_quantile(degrees int) RETURNS float8
LANGUAGE sql IMMUTABLE PARALLEL SAFE
AS $$
    SELECT CASE WHEN degrees <= 10
        THEN (ARRAY[
            12.7062047, 4.3026527, 3.1824463, 2.7764451, 2.5705818,
            2.4469119, 2.3646243, 2.3060041, 2.2621572, 2.2281389
        ])[degrees]
        ELSE z
            + (z^3 + z) / 4 / degrees
            + (5 * z^5 + 16 * z^3 + 3 * z) / 96 / degrees^2
            + (3 * z^7 + 19 * z^5 + 17 * z^3 - 15 * z) / 384 / degrees^3
            + (79 * z^9 + 776 * z^7 + 1482 * z^5 - 1920 * z^3 - 945 * z) / 92160 / degrees^4
    END
    FROM (SELECT 1.959963984540054::float8) AS normal (z)
$$;

-- The test score of the winner of `search` minus that of `other_search`, with its paired 95%
-- interval. `reason` explains a missing value. Filter on both names: there is a row for every pair.
CREATE OR REPLACE VIEW tidetune_report_pairs AS
WITH winners AS NOT MATERIALIZED (
    SELECT
        name, metric, direction, fingerprint, groups,
        (metrics ->> metric)::float8 AS score,
        resampled -> metric AS resampled,
        CASE
            WHEN best IS NULL THEN name || ' has no completed trial.'
            WHEN metrics ->> metric IS NULL THEN name || ':' || best || ' has no test score.'
        END AS no_score_reason
    FROM tidetune_searches, json_to_record(
        coalesce((SELECT test FROM tidetune_trials WHERE search = name AND number = best), '{}')
    ) AS test (metrics json, resampled json, groups jsonb)
)
SELECT
    first.name AS search,
    second.name AS other_search,
    first.metric,
    difference,
    difference - half_width AS low,
    difference + half_width AS high,
    group_count,
    CASE WHEN abs(difference) > half_width THEN
        CASE WHEN (difference > 0) = (first.direction = 'max') THEN first.name ELSE second.name END
    END AS better,
    coalesce(no_difference_reason, unpaired_reason, CASE WHEN half_width IS NULL THEN
        'There are too few test groups (' || group_count || ').'
    END) AS reason
FROM winners AS first JOIN winners AS second ON first.name <> second.name, LATERAL (
    SELECT
        CASE
            WHEN first.fingerprint IS NULL OR second.fingerprint IS NULL
            THEN 'The data may differ: no dataset is recorded for ' || concat_ws(', ',
                CASE WHEN first.fingerprint IS NULL THEN first.name END,
                CASE WHEN second.fingerprint IS NULL THEN second.name END) || '.'
            WHEN first.fingerprint <> second.fingerprint
            THEN concat('The data differ, by fingerprint: ',
                first.name, ' has ', left(first.fingerprint, 12), '; ',
                second.name, ' has ', left(second.fingerprint, 12), '.')
            WHEN (first.metric, first.direction) <> (second.metric, second.direction)
            THEN 'The objectives differ.'
            ELSE coalesce(first.no_score_reason, second.no_score_reason)
        END AS no_difference_reason,
        CASE
            WHEN first.resampled IS NULL OR second.resampled IS NULL
            THEN CASE WHEN first.resampled IS NULL THEN first.name ELSE second.name END
                || ' was recorded without its scores on resampled test groups.'
            WHEN first.groups <> second.groups
                OR json_array_length(first.resampled) <> json_array_length(second.resampled)
            THEN 'The two were scored on different resamples of the test groups.'
        END AS unpaired_reason
    OFFSET 0
) AS reasons, LATERAL (
    SELECT
        CASE WHEN no_difference_reason IS NULL THEN first.score - second.score END AS difference,
        CASE WHEN coalesce(no_difference_reason, unpaired_reason) IS NULL
            THEN (first.groups ->> 'count')::int
        END AS group_count
) AS estimate, LATERAL (
    SELECT CASE WHEN 2 * count(delta) > count(*)
        THEN var_samp(delta) * group_count / nullif(group_count - 1, 0)
    END AS variance
    FROM (
        SELECT first_score::float8 - second_score::float8 AS delta
        FROM ROWS FROM (
            json_array_elements_text(first.resampled), json_array_elements_text(second.resampled)
        ) AS scores (first_score, second_score)
        WHERE group_count > 1
    ) AS deltas
) AS spread, LATERAL (
    -- Equal differences in all groups are no stronger evidence than a sign test, which needs six.
    SELECT CASE WHEN variance > 1e-12 * difference^2 OR group_count >= 6
        THEN tidetune_get_t_quantile(group_count - 1) * sqrt(variance)
    END AS half_width
) AS confidence;
