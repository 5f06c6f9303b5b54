"""Work on Dask: one run's gradients, or a sweep's runs."""
