import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from support import same

from paceline import Plan, Run

PLAN = Plan(range(90), batch_size=1)


def wrapped(env):
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(env))
    return wrappers.FrameStackObservation(wrappers.TransformReward(env, lambda r: 2 * r), 3)


ENVIRONMENTS = {
    "one": lambda: wrappers.RecordEpisodeStatistics(wrapped(gym.make("CartPole-v1"))),
    "table": lambda: gym.make("FrozenLake-v1"),
    "sync": lambda: wrappers.vector.RecordEpisodeStatistics(
        gym.make_vec("CartPole-v1", 2, "sync", wrappers=[wrapped])
    ),
    "vectorized": lambda: wrappers.vector.NormalizeReward(gym.make_vec("CartPole-v1", 2)),
}


@pytest.mark.parametrize("kind", ENVIRONMENTS)
def test_an_environment_goes_on_in_mid_episode_with_its_wrappers_and_generators(tmp_path, kind):
    def stretch(path, steps):
        env, seen = ENVIRONMENTS[kind](), []
        env.reset(seed=0), env.action_space.seed(1)
        with Run(path, PLAN, {"env": env}, progress=False) as run:
            for _ in run.take(steps):
                observation, reward, ended, cut, info = env.step(env.action_space.sample())
                seen.append(
                    [np.array(observation), reward, ended, info.get("episode", {}).get("r")]
                )
                if isinstance(env, gym.Env) and (ended or cut):
                    env.reset()
        return seen

    unbroken = stretch(None, 90)
    assert same(stretch(tmp_path, 7) + stretch(tmp_path, 40) + stretch(tmp_path, 90), unbroken)
    assert sum(np.sum(ended) for _, _, ended, _ in unbroken) > 2


def test_a_list_of_environments_is_an_entry(tmp_path):
    def states(seed):
        envs = [gym.make("CartPole-v1") for _ in range(2)]
        for number, env in enumerate(envs):
            env.reset(seed=seed + number)
        with Run(tmp_path, PLAN, {"envs": envs}, progress=False):
            return [env.unwrapped.state for env in envs]

    assert same(states(0), states(5))


def test_what_is_not_python_data_and_other_wrappers_are_refused(tmp_path):
    env = gym.make("CartPole-v1")
    with Run(tmp_path, PLAN, {"env": env}, progress=False):
        pass
    with pytest.raises(ValueError, match="had a TimeLimit where it now has a NormalizeReward"):
        Run(tmp_path, PLAN, {"env": wrappers.NormalizeReward(env)}).__enter__()
    env.unwrapped.simulator = threading.Lock()
    with pytest.raises(TypeError, match=r"\['simulator'\] is a lock"):
        Run(tmp_path, PLAN, {"env": env}).__enter__()
