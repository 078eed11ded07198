import jax

# Before any array exists. The tests of sharding need several devices; the others use the first.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
