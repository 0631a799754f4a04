"""MaskTarget: crops each RoI's matched mask."""
