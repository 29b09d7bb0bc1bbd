# Zalando's pictures of clothes: 60,000 to train on and 10,000 held out.
_target_: starter.data.fashion_mnist.fashion_mnist
path: null # a folder with the four IDX files; by default they are downloaded once (30 MB)
url: null # a mirror to download them from
workers: 0 # processes that read for each rank; they help a slow source, and change no result
