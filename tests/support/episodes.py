"""Comparing and scoring episodes."""

import torch


def same_episodes(a, b):
    return all(map(torch.equal, a.tensors(), b.tensors()))


def nearest_accuracy(episodes):
    """The share of queries whose nearest support sample has their label."""
    distances = torch.cdist(
        episodes.query_x.flatten(2), episodes.support_x.flatten(2), compute_mode="donot_use_mm_for_euclid_dist"
    )
    return (episodes.support_y.gather(1, distances.argmin(-1)) == episodes.query_y).float().mean().item()
