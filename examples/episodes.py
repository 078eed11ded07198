"""A recurrent policy that acts with `step`, and learns with `scan(reset=...)`.

The task needs memory: an episode shows a cue at its first step, and a few steps later pays for
repeating it. Episodes end at any time, so a rollout of fixed length holds pieces of several.

`done[t]` says that step `t` *ended* an episode. `reset[t]` says that step `t` *opens* one. So
`reset[t] = done[t - 1]`, and a rollout's first flag is the last `done` of the rollout before it.
"""

import argparse
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxrnn

ENVIRONMENTS, STEPS, HIDDEN, LONGEST = 64, 32, 32, 8
OPTIMIZER = optax.adam(1e-2)


class Policy(NamedTuple):
    cell: jaxrnn.GRUCell
    head: Array


class Episodes(NamedTuple):
    """The state of every environment."""

    cue: Array
    steps_left: Array
    fresh: Array  # Whether the last step was `done`.

    @classmethod
    def start(cls, key: Array) -> "Episodes":
        cue_key, length_key = jax.random.split(key)
        cue = jax.random.randint(cue_key, ENVIRONMENTS, 0, 2)
        steps_left = jax.random.randint(length_key, ENVIRONMENTS, 2, LONGEST)
        return cls(cue, steps_left, jnp.ones(ENVIRONMENTS, bool))

    def observe(self) -> Array:
        """The cue as ±1 at the first step, and a flag at the step that asks for it."""
        return jnp.stack([self.fresh * (2.0 * self.cue - 1), self.steps_left == 0], axis=-1)

    def advance(self, action: Array, key: Array) -> tuple["Episodes", Array, Array]:
        """Returns the next state, the reward and `done`. A finished episode restarts at once."""
        done = self.steps_left == 0
        going_on = Episodes(self.cue, self.steps_left - 1, jnp.zeros_like(done))
        episodes = jax.tree.map(lambda *pair: jnp.where(done, *pair), self.start(key), going_on)
        return episodes, done * jnp.where(action == self.cue, 1.0, -1.0), done


class Rollout(NamedTuple):
    """Each array is `[time, environments, ...]`."""

    observations: Array
    logits: Array
    actions: Array
    rewards: Array
    done: Array


def act(policy: Policy, carry: Array, episodes: Episodes, key: Array) -> tuple[Any, Rollout]:
    def one_step(state: tuple[Array, Episodes], key: Array) -> tuple[Any, Rollout]:
        (carry, episodes), (action_key, restart_key) = state, jax.random.split(key)
        observation = episodes.observe()
        carry, output = jaxrnn.step(policy.cell, carry, observation, reset=episodes.fresh)
        logits = output @ policy.head
        action = jax.random.categorical(action_key, logits)
        episodes, reward, done = episodes.advance(action, restart_key)
        return (carry, episodes), Rollout(observation, logits, action, reward, done)

    return jax.lax.scan(one_step, (carry, episodes), jax.random.split(key, STEPS))


def loss_of(
    policy: Policy, carry: Array, last_done: Array, rollout: Rollout
) -> tuple[Array, Array]:
    """REINFORCE, from the carry and the `done` with which the rollout began."""
    reset = jnp.concatenate([last_done[None], rollout.done[:-1]])
    _, outputs = jaxrnn.scan(
        policy.cell, rollout.observations, initial_carry=carry, reset=reset, time_major=True
    )
    logits = outputs @ policy.head
    surprise = optax.softmax_cross_entropy_with_integer_labels(logits, rollout.actions)
    return jnp.mean(rollout.rewards * surprise), logits


@jax.jit
def update(policy: Policy, state: Any, carry: Array, episodes: Episodes, key: Array) -> Any:
    after, rollout = act(policy, carry, episodes, key)
    gradients, logits = jax.grad(loss_of, has_aux=True)(policy, carry, episodes.fresh, rollout)
    updates, state = OPTIMIZER.update(gradients, state)
    right = jnp.mean(rollout.rewards > 0, where=rollout.done)
    gap = jnp.abs(logits - rollout.logits)
    return optax.apply_updates(policy, updates), state, *after, right, gap


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=100)
    updates = parser.parse_args().updates
    if updates < 1:
        parser.error("--updates must be at least 1")

    cell_key, start_key, *keys = jax.random.split(jax.random.key(0), 2 + updates)
    policy = Policy(jaxrnn.GRUCell.init(cell_key, 2, HIDDEN), jnp.zeros((HIDDEN, 2)))
    state, episodes = OPTIMIZER.init(policy), Episodes.start(start_key)
    carry = jaxrnn.initialize_carry(policy.cell, episodes.observe())
    shares, gaps = [], []
    for key in keys:
        policy, state, carry, episodes, right, gap = update(policy, state, carry, episodes, key)
        shares.append(float(right))
        gaps.append(gap)
    print(f"answers right at the start: {shares[0]:.0%}")
    print(f"answers right at the end: {shares[-1]:.0%}")
    print(f"largest difference in logits between step and scan: {np.max(gaps):.1e}")


if __name__ == "__main__":
    main()
