"""The inputs of an experiment: settings, specs, components, configurations and study files."""
