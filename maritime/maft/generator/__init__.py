"""Scene generation components for `maft.generate`. None of them imports torch."""
