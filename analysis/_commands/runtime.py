"""JAX's global configuration, which only a command may change."""


def configure_jax(distributed: bool = False) -> None:
    """Import and configure JAX for a command, and enable the persistent compilation cache.

    Parameters
    ----------
    distributed
        Whether to connect to the other processes of a Slurm or MPI job.

    Raises
    ------
    ValueError
        If `distributed` is set and the process was started by neither `srun` nor `mpirun`.
    """
    # The command line imports this module for `--help` too, which must not wait for JAX.
    import jax
    from platformdirs import user_cache_path

    from skymuse.analysis.compilation_cache import enable_compilation_cache

    if distributed:
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise ValueError(f"--distributed needs tasks started by srun or mpirun: {error}") from None
    enable_compilation_cache(user_cache_path("skymuse"))
