"""Result rendering: Grafana dashboards, the HTML report and explanation pages."""
