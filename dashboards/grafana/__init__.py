"""Grafana dashboards, deployed through the HTTP API or as provisioning files."""
