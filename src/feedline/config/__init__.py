"""From YAML or a dict to a checked pipeline. The keys are the parameters of the real functions and classes."""
