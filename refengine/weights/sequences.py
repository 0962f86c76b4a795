"""Orders of the samplers, as the key general.sampling.sequence spells them."""

USUAL_SEQUENCE = "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"
# Since the temperature comes first in transformers, it changes what top-p and min-p keep.
TRANSFORMERS_SEQUENCE = "penalties;dry;top_n_sigma;temperature;top_k;top_p;min_p;typ_p;xtc"
