"""A log on a Dask cluster. Importing this package requires the extra `cluster`."""

from importlib.util import find_spec

from explorank.models.errors import ExplorankError

if not all(map(find_spec, ("dask", "distributed", "pyarrow"))):
    raise ExplorankError("a cluster requires Dask; in explorank's directory, run: pip install '.[cluster]'")
