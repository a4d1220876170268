"""What runs or explains a model: verification, tuning, inspection and reports."""
