"""The EPVT family, which includes PVTv2."""
