"""The plan of a run whose layout or mix has changed.

history.py          the stages that a run has been through
leftovers.py        what workers have left of a source, and how other workers divide it
source_cursors.py   where each source stands, and what it owes after its weight was lowered
replay.py           goes through the history, and plans its last stage
version1.py         the planner of runs that began with a state of version 1
"""
