"""What the NNX and the Linen modules share. Nothing here imports Flax.

weights   fresh layers, with the boxes in which Flax's initialisers put metadata
calls     Flax's calling conventions, in terms of `scan` and `step`
"""
