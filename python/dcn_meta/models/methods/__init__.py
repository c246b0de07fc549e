"""Each method's options, networks and recipes, a file for each."""

from dcn_meta.models.methods import dcn, leo, lgm, maml, matching, proto
from dcn_meta.models.methods.base import MethodConfig

METHODS: dict[str, type[MethodConfig]] = {
    "dcn": dcn.DCNConfig,
    "maml": maml.MAMLConfig,
    "leo": leo.LEOConfig,
    "lgm": lgm.LGMConfig,
    "proto": proto.ProtoConfig,
    "matching": matching.MatchingConfig,
}
"""An entry here gives a method to `LearnerSpec`, to settings files and to `dcn train --method`."""
