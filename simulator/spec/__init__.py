"""Frozen records that describe a training run."""

from simulator.spec.cluster import Cluster
from simulator.spec.constants import Constants
from simulator.spec.device import Device
from simulator.spec.framework import Framework
from simulator.spec.job import Job
from simulator.spec.model import Encoder, Model
from simulator.spec.record import GIB, Record
from simulator.spec.strategy import Strategy

__all__ = ["GIB", "Cluster", "Constants", "Device", "Encoder", "Framework", "Job", "Model", "Record", "Strategy"]
