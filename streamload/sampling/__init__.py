"""The planner: which samples form which batch on which rank. Integers in, integers out, no I/O.

Read the files in this order:

    order/items.py          a shard's rows become items, the things that are placed in batches
    order/cuts.py           where chunks and crops start
    order/members.py        several samples become one item
    batching/budget.py      the limits on a batch, and what an item weighs under them
    order/epoch_order.py    an epoch's items lie on a line from 0 to 1, which workers divide
    order/windows.py        a worker cuts its part of the line into windows
    batching/ordering.py    a window is sorted by length
    batching/batchers.py    and cut into batches
    batching/packed.py      or it is packed, without padding
    batching/groups.py      or its groups are dealt out, one of a value to a batch
    order/step_order.py     a window's batches leave in an order that all ranks share
    schedule.py             a rank takes its steps from its workers in turn
    plan.py                 puts these together for an epoch that runs undisturbed
    dealing.py              real ranks take the batches of virtual ones
    resume/                 plans a run whose layout or mix has changed

A saved state names a step of a plan. Any change to a plan's outcome, down to a hash salt such as
"lane", therefore needs a new state version, and a `Planner` that keeps the old outcome.
"""
