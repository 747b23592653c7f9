"""The service's operations, independent of HTTP: one module for each kind of operation on a `Service`."""
