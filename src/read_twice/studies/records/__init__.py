"""Small models that learn on invented records to fill in a field, and are then asked about real ones."""
