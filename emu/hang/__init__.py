"""Hang diagnosis: watching a job, proving that waits cannot end, and saying who is at fault.

The pure half turns a ``Snapshot`` into findings. It touches no process, thread, clock or shared memory, so a test can
give it a snapshot made by hand. A contract in pyproject.toml checks what it imports.

- ``proof``: which waits can never end.
- ``graph``: who was meant to end each wait.
- ``blame``: from that graph to findings. ``outline`` and ``sites`` make their parts, and ``deviants`` sharpens them.
- ``suspects``: the same, when nothing is proved.
- ``conclusion``: which findings make the job's report, and in which order.

The other half gathers the snapshot, and acts on the findings.

- ``reader``: takes the snapshot. ``describe``, ``describe_comm`` and ``describe_flag`` interpret each kind of wait.
- ``stacks`` and ``native``: what the program's own threads are doing, in Python and in compiled code.
  ``call_path`` has the latter's stacks, ``census`` knows when none can run, and ``unwinding`` finds their exceptions.
- ``stalls``: notices waits that last long.
- ``dump``: the stack of a rank that has crashed, or whose GIL is held.
- ``watchdog``: looks at the job now and then, and runs the pure half when it has stopped moving.
- ``agent``: a thread in each rank that answers the watchdog, and runs one if the job has no launcher.
- ``handler``: what the wait function calls to turn a verdict or a timeout into an error.
"""
