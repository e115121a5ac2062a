"""The solvers, one criterion to a file, and the certificate that they share."""
