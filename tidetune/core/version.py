"""The version, defined in code because the bundle sent to a cluster has no package metadata."""

VERSION = "0.3.0"
