"""The planner: which samples form which batch on which rank. Integers in, integers out, no I/O.

Read the files in this order:

    items.py        a shard's rows become items, the things that are placed in batches
    chunks.py       where the chunks of long recordings start; crops.py does so for crops
    budget.py       the limits on a batch, and what an item weighs under them
    epoch_order.py  an epoch's items lie on a line from 0 to 1, which workers divide
    windows.py      a worker cuts its part of the line into windows
    batching.py     a window is sorted by length and cut into batches
    packing.py      or it is packed, without padding
    step_order.py   a window's batches leave in an order that all ranks share
    schedule.py     a rank takes its steps from its workers in turn
    plan.py         puts these together for an epoch that runs undisturbed

and for a run whose layout or mix has changed:

    history.py      the stages that a run has been through
    backlog.py      what workers have left of a source, and how other workers divide it
    ledger.py       where each source stands, and what it owes after its weight was lowered
    replay.py       goes through the history, and plans its last stage
    version1.py     how states of version 1 divide what is left

A saved state names a step of a plan. Any change to a plan's outcome, down to a hash salt such as
"lane", therefore needs a new state version.
"""
