"""Moved to `opgraft.engine.plan`."""

from opgraft.engine.plan import PlanFile as PlanFile
from opgraft.engine.plan import is_engine as is_engine
from opgraft.engine.plan import read_plan as read_plan
