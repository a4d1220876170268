"""Gives convolutions the data format that their device needs, with the fewest transposes.

`policy` says what each op wants, `moves` how a node works in the other layout, `regions` which
nodes will, and `rewriting` makes it so. That happens once for each direction and rank.
"""

from __future__ import annotations

from graphwright.ir import Node
from graphwright.ops.traits import layouts
from graphwright.passes.layout import moves
from graphwright.passes.layout.facts import Facts
from graphwright.passes.layout.policy import Policy, Wish
from graphwright.passes.layout.regions import Region
from graphwright.passes.layout.rewriting import Rewrite
from graphwright.passes.layout.turns import TURNS, Turn, turn_of
from graphwright.rewrite import Context

_CANDIDATES = frozenset(("Transpose", *layouts.FORMATTED, *layouts.FUSED))
_NEEDS_ONEDNN = (
    "cpu_layout_conversion is NHWC_TO_NCHW: on a CPU the result runs only with oneDNN "
    "(TF_ENABLE_ONEDNN_OPTS=1)"
)


def run(context: Context) -> None:
    policy = Policy(context.workspace)
    transposes, layers = _candidates(context, policy)
    if not transposes and not layers:
        return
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
            transposes, layers = _candidates(context, policy)
            facts = Facts(context)


def _candidates(context: Context, policy: Policy) -> tuple[list[Node], list[Node]]:
    """The Transposes that move channels, and the ops that would rather have another format."""
    transposes, layers = [], []
    for node in [node for node in context.graph.nodes.values() if node.op.name in _CANDIDATES]:
        if node.op.name != "Transpose":
            if policy.wish(node) in (Wish.PREFER, Wish.MUST):
                layers.append(node)
        elif turn_of(node):
            transposes.append(node)
    return transposes, layers


def _wanted_turn(context: Context, policy: Policy, facts: Facts, node: Node) -> Turn | None:
    rank = moves.rank_of_images(node, facts)
    if rank in (4, 5):
        return Turn.of(rank, not layouts.is_channels_first(node.op))
    if policy.wish(node) is Wish.MUST:
        is_known = node.op.signature is not None and node.op.name in layouts.FORMATTED
        context.skip(node, moves.UNKNOWN_RANK if is_known else moves.UNKNOWN_OP)
    return None


def _warn_of_onednn(context: Context, policy: Policy, turned: list[Node]) -> None:
    on_cpu = (node.op for node in turned if policy.kind(node) == "cpu")
    if any(map(layouts.is_channels_first, on_cpu)):
        context.workspace.warn(_NEEDS_ONEDNN)
