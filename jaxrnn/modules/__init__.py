"""What the NNX and the Linen modules share. Nothing here imports Flax.

weights        fresh layers, with the boxes in which Flax's initialisers put metadata
calls          Flax's calling conventions, in terms of `scan` and `step`

For `RNN`, which runs a cell of Flax's:

rnn            a call, run by `scan` or else by Flax's own loop
by_row         the cell as a `FunctionCell`
batched        the cell's graph for a whole batch, and the random bits that it draws
independence   whether that graph keeps the rows apart
lowering       faster ways to write one row's products and convolutions
"""
