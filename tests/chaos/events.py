"""Tells the test what a process is about to do, and waits for its word. It is also the reward."""

import json
import os
import socket
from pathlib import Path

import ray

import foveate


def settings():
    """In a file, since the nodes of a cluster do not get the test's variables."""
    return json.loads(Path(__file__).with_name("chaos.json").read_text())


def announce(kind, **details):
    who = ray.get_runtime_context().get_actor_name()
    event = {"kind": kind, "who": who, "pid": os.getpid(), "host": ray.util.get_node_ip_address()}
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(settings()["socket"])
        line.sendall(json.dumps(event | details).encode() + b"\n")
        line.recv(1)


class Spread(foveate.Reward):
    def score(self, samples):
        announce("scoring")
        return [(sum(map(ord, s.completion)) + len(s.images)) % 7 / 7 for s in samples]


class Echo(foveate.Environment):
    def reset(self, task):
        return "Go."

    def step(self, reply):
        announce("playing")
        return foveate.Observation("Again.", reward=sum(map(ord, reply)) % 5)
