"""Dataset checks for class imbalance, duplicates across splits and label leakage."""

from tidetune.maritime.data_check.checks import DataCheck, check_dataset

__all__ = ["DataCheck", "check_dataset"]
