"""Learner ranks in processes of their own. They stay up, since starting them is the slow part."""

import multiprocessing
import os
import traceback

import torch

from foveate.workers.transfer.rendezvous import join_learners, serve
from tests.support.needs import require


def _serve(rendezvous, rank, count, device, pipe):
    os.environ["LOCAL_RANK"] = str(rank if device == "cuda" else 0)
    os.environ.pop("TORCHDYNAMO_DISABLE", None)  # an earlier test's engine on vLLM sets it
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    if device == "cuda":
        torch.cuda.set_device(rank)
    join_learners(rendezvous, rank, count, device, 60)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((True, function(*arguments)))
        except Exception:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    def __init__(self, count, device="cpu", deadline_s=240):
        self._deadline_s = deadline_s
        self._count, self._device, self._processes = count, device, []

    def call(self, function, *arguments):
        """Run a module-level function on every rank, and return the ranks' results."""
        require("ranks")
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send((function, arguments))
            replies = []
            for pipe in self._pipes:
                assert pipe.poll(self._deadline_s), "a rank hangs"
                replies.append(pipe.recv())
            failures = [text for succeeded, text in replies if not succeeded]
            assert not failures, "\n".join(failures)
        except BaseException:
            self.close()  # the ranks may be out of step
            raise
        return [result for _, result in replies]

    def close(self):
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.join()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        (self._store, rendezvous_address), self._pipes = serve("127.0.0.1", 60), []
        for rank in range(self._count):
            ours, theirs = context.Pipe()
            arguments = (rendezvous_address, rank, self._count, self._device, theirs)
            self._processes.append(context.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)
