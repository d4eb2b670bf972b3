"""A replica is a whole engine on its own device. Replicas run on Ray, share one queue, and need the extra `ray`.

They are tested on the CPUs of one machine, and **have not run on a GPU or across nodes**. `--max-memory`, `--max-queue`
and `--cache-tokens` apply to each replica. With `--parallel`, each has several ranks, with a device for each.
"""
