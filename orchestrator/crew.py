"""All of a run's actors, started in the order that finds a mistake soonest."""

from dataclasses import dataclass
from functools import partial
from typing import Self

from foveate.actors.learner import LearnerActor
from foveate.actors.reward import RewardActor
from foveate.actors.rollout import RolloutActor
from foveate.config import Config
from foveate.orchestrator.display import Display
from foveate.orchestrator.episodes import Player
from foveate.orchestrator.experience import Experience
from foveate.orchestrator.feed import Feed
from foveate.orchestrator.handover import Handover
from foveate.orchestrator.launch import Launcher, Renewable
from foveate.orchestrator.placement import Plan
from foveate.orchestrator.pools.engines import Engines
from foveate.orchestrator.pools.environments import Environments
from foveate.orchestrator.pools.features import Features
from foveate.orchestrator.pools.learners import Learners
from foveate.orchestrator.pools.preparers import Preparers
from foveate.orchestrator.pools.rewards import Rewards
from foveate.orchestrator.waiting import together
from foveate.workers.job import for_any_node


@dataclass(frozen=True)
class Crew:
    preparers: Preparers
    engines: Engines
    learners: Learners
    rewards: Rewards
    experience: Experience
    features: Features

    @classmethod
    async def start(
        cls, launcher: Launcher, config: Config, plan: Plan, display: Display, rows_drawn: int
    ) -> Self:
        """The processor, the rewards and the first rows must work before a model is placed."""
        config = for_any_node(config)
        if set(plan.on_gpus) - {plan.engines, plan.learners}:  # else none is taken until later
            for role in plan.on_gpus:
                await launcher.reserve(role)
        display.doing("Checking the model, the data and the rewards", announce=True)
        preparers, rewards, environments = await together(
            [
                Preparers.start(launcher, config, plan),
                _rewards(launcher, config, plan, display),
                Environments.start(launcher, config, plan),
            ]
        )
        feed = Feed(preparers, config, display.warn)
        if plan.runtime.learning:
            await feed.open(rows_drawn)
        await preparers.open_evaluation_rows()

        display.doing(f"Starting {plan.summary}", announce=True)
        engines, learners = await _models(launcher, config, plan)
        runtime = plan.runtime
        features = Features(learners if runtime.learning else None, config, runtime.colocated)
        player = environments and Player(environments, preparers, config, display.warn, features)
        experience = Experience(feed, engines, rewards, player, config, features)
        return cls(preparers, engines, learners, rewards, experience, features)

    async def close(self) -> None:
        await self.experience.close()
        self.features.forget()
        self.rewards.close()
        await self.engines.close()


async def _models(launcher: Launcher, config: Config, plan: Plan) -> tuple[Engines, Learners]:
    handover = Handover(shared=plan.runtime.colocated)
    hosts = await launcher.place(RolloutActor, plan.engines)  # first: their bundles are the largest
    start_engines = partial(Engines.start, hosts, config, plan, handover)
    if not plan.runtime.learning:
        return await start_engines(), Learners([], config.cluster.timeout_s, handover)
    if not plan.runtime.colocated:
        ranks = await launcher.place(LearnerActor, plan.learners)
        engines, learners = await together(
            [start_engines(), Learners.start(ranks, config, plan, handover)]
        )
        return engines, learners
    ranks = await launcher.place_beside(LearnerActor, plan.learners, hosts)
    engines = await start_engines()  # alone: vLLM would count a loading learner's memory as its own
    await handover.to_learners()
    return engines, await Learners.start(ranks, config, plan, handover)


async def _rewards(launcher: Launcher, config: Config, plan: Plan, display: Display) -> Rewards:
    placed = await together(launcher.place(RewardActor, role) for role in plan.rewards)
    replicas = {
        name: [Renewable(launcher, actor) for actor in actors]
        for name, actors in zip(config.named_rewards, placed, strict=True)
    }
    return await Rewards.start(replicas, config, display.warn)
