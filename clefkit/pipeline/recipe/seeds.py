"""Moves all of a plan's seeds together, so that a sweep can repeat a run independently."""

from dataclasses import replace

from clefkit.api.systems import Member, System
from clefkit.pipeline.recipe.plan import Plan

SEED_OFFSET = "sweep.seed_offset"
"""A private override. Overriding `seed` would give members with seeds of their own the same one."""


def with_seed_offset(plan: Plan, offset: int) -> Plan:
    """Add to the seed of every plugin that has one. The split's seed stays."""

    def moved(system: System) -> System:
        seed = _seed_of(system)
        return system if seed is None else system.model_copy(update={"seed": seed + offset})

    return replace(plan, systems=list(map(moved, plan.systems))) if offset else plan


def seed_range(plan: Plan) -> range:
    """Return the range of the members' seeds or, if no member is trained, the later stages'."""
    systems = [stage.system for stage in plan.stages()]
    members = [system for system in systems if isinstance(system, Member)]
    seeds = [seed for seed in map(_seed_of, members or systems) if seed is not None]
    return range(min(seeds), max(seeds) + 1) if seeds else range(0)


def _seed_of(system: System) -> int | None:
    seed = dict(system).get("seed")
    return seed if isinstance(seed, int) else None
