"""PPO on Gymnasium's CartPole: a plan with no data, and the environments in the state.

A step plays for a while, and then learns from that in several updates (Schulman et al., 2017).
"""

import argparse
from pathlib import Path

import gymnasium
import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.optim.lr_scheduler import LinearLR

from paceline import Plan, Run

ENVIRONMENTS, HORIZON = 8, 64  # a step makes so many moves in each of so many environments
PASSES, MINIBATCH = 8, 128
DISCOUNT, SMOOTHING, CLIP = 0.98, 0.9, 0.2


def mlp(outputs: int) -> nn.Module:
    hidden = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = mlp(2), mlp(1)

    def forward(self, observations: Tensor) -> tuple[Categorical, Tensor]:
        """What it would do, and the reward that it expects from here on."""
        policy = Categorical(logits=self.actor(observations), validate_args=False)
        return policy, self.critic(observations).squeeze(-1)


@torch.no_grad()
def play(agent: Agent, run: Run) -> list[Tensor]:
    """Observations, actions, their log probabilities, advantages and returns: a row a move."""
    envs, game = run.state["envs"], run.state["game"]
    moves = []
    for _ in range(HORIZON):
        seen = game["observations"]
        policy, value = agent(seen)
        action = policy.sample()  # a run seeds the random numbers of every step
        *outcome, info = envs.step(action.numpy())
        following, reward, fell, timed_out = map(torch.tensor, outcome)
        surprise = reward.float() + DISCOUNT * agent(following)[1] * ~fell - value
        # The move after an episode's end only resets that environment, and teaches nothing.
        counts, ended = ~game["ended"], fell | timed_out
        moves.append((seen, action, policy.log_prob(action), value, surprise, ended, counts))
        game.update(observations=following, ended=ended)
        for score in info["episode"]["r"][ended.numpy()] if "episode" in info else ():
            run.log(score=score)  # several values in a step give their mean

    seen, actions, log_probs, values, advantages, ended, counts = map(
        torch.stack, zip(*moves, strict=True)
    )
    for move in reversed(range(HORIZON - 1)):
        advantages[move] += DISCOUNT * SMOOTHING * advantages[move + 1] * ~ended[move]
    return [each[counts] for each in (seen, actions, log_probs, advantages, advantages + values)]


def loss_of(agent: Agent, moves: list[Tensor]) -> Tensor:
    seen, actions, log_probs, advantages, returns = moves
    policy, values = agent(seen)
    ratio = (policy.log_prob(actions) - log_probs).exp()
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return 0.5 * (values - returns).square().mean() - gain.mean()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default="runs/ppo", help="the run's folder")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    plan = Plan(None, steps=args.steps, seed=args.seed)
    torch.set_num_threads(1)  # the networks are too small to gain from more
    torch.manual_seed(plan.seed)  # the first weights are made before the run takes over
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), lr=2e-3)
    scheduler = LinearLR(optimizer, 1.0, 0.0, total_iters=plan.total_steps)

    envs = gymnasium.make_vec("CartPole-v1", ENVIRONMENTS, vectorization_mode="sync")
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
    observations, _ = envs.reset(seed=plan.seed)
    game = {"observations": torch.tensor(observations), "ended": torch.zeros(ENVIRONMENTS).bool()}

    # Episodes run on from step to step, so the environments and what they last showed are state.
    state = dict(model=agent, optimizer=optimizer, scheduler=scheduler, envs=envs, game=game)
    with Run(args.dir, plan, state, checkpoint="5 steps") as run:
        for _ in run:
            moves = play(agent, run)
            for _ in range(PASSES):
                for rows in torch.randperm(len(moves[0])).chunk(len(moves[0]) // MINIBATCH + 1):
                    loss = loss_of(agent, [column[rows] for column in moves])
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    run.log(loss=loss)
            scheduler.step()

    last = list(envs.return_queue)[-20:]
    print(f"score: {sum(last) / len(last):.1f} over the last {len(last)} episodes, of at most 500")


if __name__ == "__main__":
    main()
