"""DELUGE: normalising flows for the posterior of a chain.

FlowJAX is slow to import, so `stages` and `trainer`, which need it, are imported on first use.
"""

from skymuse.inference._flows.architecture import Architecture
from skymuse.inference._flows.checks import FlowCheck, check_flow
from skymuse.inference._flows.flow import Flow
from skymuse.inference._flows.reduction import reduce_chain
from skymuse.inference._flows.training import fit_flow, search_flows

__all__ = ["Architecture", "Flow", "FlowCheck", "check_flow", "fit_flow", "reduce_chain", "search_flows"]
