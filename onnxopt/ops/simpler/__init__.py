"""Write standard ops in simpler ones, for toolchains and opsets that lack them."""
