"""`oscar-kv replay`: a log of requests through each cache, against BF16 and a yardstick."""
