"""The HTML that a notebook shows for a search. It has no script and sets no colours."""

from jinja2 import Environment

from tidetune.analysis.trial_text import get_roles
from tidetune.core.utils.formatting import format_param, format_value
from tidetune.storage.record.reader import Record

_TOP_TRIAL_COUNT = 10

# The classes stop MathJax from typesetting text between dollar signs.
_TEMPLATE = """\
<div class="tex2jax_ignore mathjax_ignore">
<p><strong>{{ search.name }}</strong> ({{ search.model }}): {{ search.state }},
{{ trial_count }} of {{ search.budget }} trials.
{% if search.best is not none %}
Best: trial {{ search.best }}. Verdict: {{ search.verdict }}.
{% endif %}
{{ (search.confirmation or {}).get("reason") or search.error or "" }}</p>
{% if search.tags %}<p>Tags:
{% for tag in search.tags %} <code>{{ tag }}</code>{% endfor %}</p>{% endif %}
{% if search.note %}<p style="white-space: pre-wrap">{{ search.note }}</p>{% endif %}
{% if rows %}<div style="overflow-x: auto"><table>
<thead><tr>{% for header in headers %}<th>{{ header }}</th>{% endfor %}</tr></thead>
<tbody>{% for row in rows %}
<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</tbody></table></div>{% endif %}
{% if trial_count > rows | length %}<p><code>to_dataframe()</code> has every trial.</p>{% endif %}
</div>"""


def render_search_html(record: Record) -> str:
    """Return the search's state, with its winner, its top trials and its baseline."""
    search, ranked = record.get_search(), record.get_trials(ranked=True)
    required_numbers = (search.best, search.baseline_number)
    trials = [
        trial
        for index, trial in enumerate(ranked)
        if index < _TOP_TRIAL_COUNT or trial.number in required_numbers
    ]
    test_metrics = [search.metric] if any(trial.test for trial in trials) else []
    headers = ["trial", "role", "state", "epochs", *search.objectives]
    headers += [*(f"test {name}" for name in test_metrics), *search.searched]
    rows = [
        [
            str(trial.number),
            " ".join(get_roles(search, trial)),
            trial.state,
            trial.epochs,
            *map(trial.metrics.get, search.objectives),
            *map((trial.test or {}).get("metrics", {}).get, test_metrics),
            *(format_param(trial.params.get(name)) for name in search.searched),
        ]
        for trial in trials
    ]
    cells = [list(map(format_value, row)) for row in rows]
    template = Environment(autoescape=True).from_string(_TEMPLATE)
    return template.render(search=search, trial_count=len(ranked), headers=headers, rows=cells)
