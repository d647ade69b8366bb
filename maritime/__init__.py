"""Maritime models, sensor readers and dataset generators. Does not import Ray."""
