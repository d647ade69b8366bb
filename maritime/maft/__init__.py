"""MAFT: late fusion of aerial, SAR, acoustic and AIS data by self-attention."""
