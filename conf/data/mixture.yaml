# Several data sets at once. Each source is a data config with a weight, which is its share of the
# examples: +data@data.sources.web=tokens data.sources.web.path=web/ +data.sources.web.weight=3
_target_: starter.data.mixture.mixture
_recursive_: false # the mixture builds its sources, without their weights
sources: {} # by name. Each one's eval set is logged as eval/NAME/..., and all together as eval/...
workers: 0 # processes that read for each rank; they help a slow source, and change no result
