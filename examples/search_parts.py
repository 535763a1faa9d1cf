"""A user's own rule, postproc, mutator, cost model and search strategy.

Run this file to tune a matmul with all five.
A job file names them by import path: "search_parts:TileAndVectorize".
"""

import math

import tilewright as tw
from tilewright.search import CostModel, Proposal, SearchStrategy
from tilewright.space import Mutator, Postproc, ScheduleRule


class TileAndVectorize(ScheduleRule):
    """Gives a block with two spatial loops and a reduction a register tile of rows by vectors."""

    def apply(self, sch, block):
        loops = sch.get_loops(block)
        if len(loops) != 3 or len(sch.get(block).definition.reduce) != 1:
            return [sch]
        lanes = self.context.target.cpu.vector_bytes // 4
        rows = sch.choose("rows", [1, 2, 4, 8, 16], weights=[1, 2, 4, 2, 1])
        vectors = sch.choose("vectors", [1, 2, 4, 8], weights=[2, 4, 2, 1])
        i, j, k = loops
        i_outer, row = sch.split(i, [None, rows])
        j_outer, vector, lane = sch.split(j, [None, vectors, lanes])
        sch.reorder(i_outer, j_outer, k, row, vector, lane)
        sch.unroll(row)
        sch.unroll(vector)
        sch.vectorize(lane)
        threaded = sch.copy()
        threaded.parallel(i_outer)
        return [sch, threaded]  # a fork: the search tries both


class FitsRegisters(Postproc):
    """Discards a tile whose accumulators would spill."""

    def apply(self, sch):
        decisions = sch.trace.named_decisions()
        return decisions.get("rows", 1) * decisions.get("vectors", 1) < self.context.target.cpu.registers


class Reshape(Mutator):
    """Doubles one side of the tile and halves the other. A value not on offer falls to the nearest."""

    def apply(self, trace):
        decisions = trace.named_decisions()
        if "rows" not in decisions:
            return None
        grow, shrink = self.context.rng.sample(["rows", "vectors"], 2)
        return trace.with_choice(grow, decisions[grow] * 2).with_choice(shrink, decisions[shrink] // 2)


class NearestNeighbour(CostModel):
    """Expects a proposal to cost what the most similar trial did."""

    def initialize(self, context):
        self.known = []

    def update(self, proposals, latencies_s):
        self.known += [(set(p.decisions.items()), latency) for p, latency in zip(proposals, latencies_s)]

    def predict(self, proposals):
        def cost(proposal):
            distances = ((len(set(proposal.decisions.items()) ^ known), s) for known, s in self.known)
            return min(distances, default=(0, math.inf))[1]

        return [cost(proposal) for proposal in proposals]


class HillClimb(SearchStrategy):
    """Tries the most promising mutation of the best so far, then a fresh draw."""

    def propose(self, search):
        mutants = [search.mutate(best.trace) for best in search.best[:1] * 4]
        proposals = [Proposal(trace.named_decisions(), "climbed") for trace in mutants if trace]
        yield from (search.rank(proposals) or proposals)[:1]
        yield {}


if __name__ == "__main__":
    result = tw.tune(
        tw.ops.matmul(m=128, n=128, k=128),
        "llvm",
        trials=24,
        rules=[TileAndVectorize()],
        postprocs=[FitsRegisters()],
        mutators=[Reshape(), "default"],
        cost_model=NearestNeighbour(),
        strategy=HillClimb(),
        baseline=False,
    )
    print(result, result.trace.named_decisions())
