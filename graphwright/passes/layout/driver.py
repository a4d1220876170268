"""Converts one region for each direction and rank."""

from __future__ import annotations

from graphwright.ir import Node
from graphwright.ops.families import Formatted
from graphwright.passes.layout import moves
from graphwright.passes.layout.facts import Facts
from graphwright.passes.layout.policy import Policy, Wish
from graphwright.passes.layout.regions import Region
from graphwright.passes.layout.rewriting import Rewrite
from graphwright.passes.layout.turns import TURNS, Turn, turn_of
from graphwright.rewrite import Context

_NEEDS_ONEDNN = (
    "cpu_layout_conversion is NHWC_TO_NCHW: on a CPU the result runs only with oneDNN "
    "(TF_ENABLE_ONEDNN_OPTS=1)"
)


def convert(context: Context, policy: Policy, transposes: list[Node], layers: list[Node]) -> None:
    """Grow a region from these candidates for each permutation, and convert its best part."""
    facts = Facts(context)
    wanted = [_wanted_turn(context, policy, facts, node) for node in layers]
    # What devices ask for goes first: it may leave no transposes for the other turns to remove.
    for turn in dict.fromkeys((*filter(None, wanted), *TURNS.values())):
        seeds = [node for node in transposes if turn_of(node) in (turn, turn.back)]
        seeds += [node for node in layers if _wanted_turn(context, policy, facts, node) == turn]
        if not seeds or not context.allows(turn.rule):
            continue
        region = Region(context, policy, facts, turn)
        if chosen := region.choose(seeds):
            turned = Rewrite(context, turn, chosen, facts, region.link).run()
            _warn_of_onednn(context, policy, turned)
            context.record(turn.rule, *turned)
            transposes, layers = policy.candidates(context.graph)
            facts = Facts(context)


def _wanted_turn(context: Context, policy: Policy, facts: Facts, node: Node) -> Turn | None:
    rank = moves.rank_of_images(node, facts)
    if rank in (4, 5):
        return Turn.of(rank, not node.op.is_channels_first)
    if policy.wish(node) is Wish.MUST:
        is_known = isinstance(node.op, Formatted)
        context.skip(node, moves.UNKNOWN_RANK if is_known else moves.UNKNOWN_OP)
    return None


def _warn_of_onednn(context: Context, policy: Policy, turned: list[Node]) -> None:
    on_cpu = (node for node in turned if policy.kind(node) == "cpu")
    if any(node.op.is_channels_first for node in on_cpu):
        context.workspace.warn(_NEEDS_ONEDNN)
