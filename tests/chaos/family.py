"""Named as `model.family`, this file runs in every actor, and announces events from deep inside."""

import functools

import ray
from events import announce, settings

from foveate.workers.models.families.smolvlm import SmolVlm


class Announcing(SmolVlm):
    def __init__(self, config):
        super().__init__(config)
        if ray.is_initialized():  # not in a server
            _install()


def _wrap(owner, name):
    def install(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    return install


@functools.cache
def _install():
    from foveate.workers.transfer import collective

    announce("start")
    if settings()["small_buckets"]:  # vLLM's own processes would not follow
        collective.BUCKET_BYTES = 2**16
    role = ray.get_runtime_context().get_actor_name().partition("-")[0]
    {"learner": _in_a_learner, "preparer": _in_a_preparer, "rollout": _in_an_engine}[role]()


def _in_a_preparer():
    from foveate.workers.prompts.preparer import Preparer

    @_wrap(Preparer, "render")
    def _(render, *args):
        announce("preparing")
        return render(*args)

    @_wrap(Preparer, "demonstration")
    def _(demonstration, *args):
        announce("preparing")
        return demonstration(*args)

    @_wrap(Preparer, "context")
    def _(context, *args):
        announce("after a reset")
        return context(*args)


def _in_an_engine():
    from foveate.workers.engines.base import Engine

    @_wrap(Engine, "episode")
    def _(episode, *args):
        announce("generating")
        return episode(*args)


def _in_a_learner():
    from foveate.workers.learners.backends import dcp, dcp_writer
    from foveate.workers.learners.learner import Learner
    from foveate.workers.learners.policy import Policy
    from foveate.workers.transfer.weights import Weights

    @_wrap(Learner, "train_on")
    def _(train, self, shares, step):
        rows = [x.prompt.example.origin for share in shares for x in share.groups]
        announce("training", trained=step, rows=rows)
        return train(self, shares, step)

    @_wrap(Policy, "hidden")
    def _(hidden, *args):
        if (states := hidden(*args)).requires_grad:
            states.register_hook(lambda _: announce("backward"))
        return states

    @_wrap(Weights, "__iter__")
    def _(stream, self):
        for index, named in enumerate(stream(self)):
            if index == len(self.manifest.names) // 2:
                announce("broadcast")
            yield named

    @_wrap(dcp.StagedState, "stage")
    def _(stage, self):
        announce("staging")
        return stage(self)

    @_wrap(dcp_writer, "write_shards")
    def _(write, location, token, shards):
        shards, saved = list(shards), int(location[-6:])

        def announcing():
            for index, shard in enumerate(shards):
                if index == len(shards) // 2:
                    announce("mid-write", saved=saved)
                yield shard

        announce("saving", saved=saved)
        index = write(location, token, announcing())
        announce("half saved", saved=saved)  # this rank's shards are on disk, and the index is not
        return index

    @_wrap(dcp_writer, "write_metadata")
    def _(write, location, *args):
        write(location, *args)
        announce("indexed", saved=int(location[-6:]))  # only the driver's files are missing
