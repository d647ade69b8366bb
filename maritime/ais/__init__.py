"""AIS reader shared by MAFT and MF-GCN. See `docs/maritime/ais.md`."""

from tidetune.maritime.ais.reader import AisLog, read_ais

__all__ = ["AisLog", "read_ais"]
