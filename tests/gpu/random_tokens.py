"""The data set on which the drivers train."""

import torch

MOST_STEPS = 1000


class RandomTokens(torch.utils.data.Dataset):
    """`sample_of` draws one sample for the run, under the names that its framework reads."""

    def __init__(self, run, sample_of):
        self.run = run
        self.sample_of = sample_of

    def __len__(self):
        return MOST_STEPS * self.run.job.global_batch

    def __getitem__(self, _):
        return self.sample_of(self.run)
