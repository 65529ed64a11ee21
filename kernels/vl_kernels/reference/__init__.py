"""The reference kernels, in plain torch. They judge the others, and stand in for any that is missing or wrong."""
