"""Search files: schema, validation, sampling and presets."""
