"""A user's own code, against the public names alone."""

import foveate


class Counting(foveate.Reward):
    """Scores by how often it has seen a row, so a resume needs its state. Odd rows always tie."""

    def __init__(self):
        self.seen = {}

    def score(self, samples):
        row = samples[0].row["prompt"]
        self.seen[row] = self.seen.get(row, 0) + 1
        varies = int(row[4]) % 2 == 0
        return [self.seen[row] * (1 + varies * (sum(each.ids) % 3)) for each in samples]

    def state_dict(self):
        return self.seen

    def load_state_dict(self, state):
        self.seen = state
