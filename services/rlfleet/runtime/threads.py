"""How the numerical libraries use threads. They read this once, as they load."""

THREAD_DEFAULTS = {
    # Left alone, NumPy starts a thread for every core of the host, and no service uses them.
    "OPENBLAS_NUM_THREADS": "1",
    # Threads that spin while they wait keep the cores from those that they wait for. Where
    # services share cores, that makes an update many times slower than on one thread.
    "OMP_WAIT_POLICY": "PASSIVE",
}
