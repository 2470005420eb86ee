"""Take the state of live objects, and give it back all or nothing.

``live`` sorts the caller's objects by kind, and ``transaction`` runs their loads together.

Saving
    ``plain`` turns state into plain data, with ``objects`` for instances of classes. ``snapshot``
    copies it for a background save, and ``divergence`` looks for NaN in it. On a load, ``revive``
    undoes what ``plain`` did.
Modules
    ``modules`` loads one. ``remapping`` runs the plugins over the file's keys, and ``peft`` names
    an adapter's. ``fit`` pairs those keys with the module's, and ``requirements`` decides whether
    the load may go ahead. ``misfits`` and ``casts`` check single values, and ``nesting`` those in
    containers. A module with loading code of its own first gets a ``backup``, and
    ``observed_load`` sees what that code takes. ``meta`` fills a module on the meta device, and
    ``wrappers`` sees through DDP and ``torch.compile``.
Optimizers
    ``optimizers`` matches stored state to parameters by name, and ``moments`` keeps its dtype and
    memory format. ``schedules`` knows the kinds of scheduler, and ``edits`` keeps a resume from
    undoing an edited setting. ``loose`` is for parameters that belong to no module.
The rest
    ``rng`` is for the random generators, ``loader`` for a data loader's place in its epoch,
    ``shards`` for DTensors, and ``zero`` for ZeRO.
"""
