# Prometheus rules for servers with the 2-bit cache. The thresholds are starting points.
groups:
  - name: oscar-kv
    rules:
      - alert: OscarKvDrift
        expr: avg by (job, instance) (oscar_kv:drift) > 1.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Traffic rounds worse than the calibration text. Replay recent requests, and calibrate on them.
      - alert: OscarKvLayerDrift
        expr: avg by (job, instance, layer, side) (oscar_kv:drift) > 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One layer rounds far worse than in calibration. Replay recent requests, and calibrate on them.
      - alert: OscarKvNotFinite
        # Only NaN and infinity differ from themselves by anything but 0.
        expr: count by (job, instance) (oscar_kv:error - oscar_kv:error != 0)
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Keys or values are not finite. Roll back.
      - alert: OscarKvMixedProfiles
        expr: count by (job, model_name) (count by (job, model_name, profile) (oscar_kv:info)) > 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Replicas of one model have different profiles. Unless this is a trial, give them all the same.
      - alert: OscarKvSinkMisses
        expr: rate(oscar_kv:sink_misses_total[15m]) > 0.1 * rate(oscar_kv:sink_hits_total[15m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Prefix hits are lost because their sinks were evicted. Raise OSCAR_KV_SINK_ENTRIES.
      - alert: OscarKvQueueWithFreeCache
        expr: sglang:num_queue_reqs > 0 and on (job, instance) sglang:token_usage < 0.5 and on (job, instance) oscar_kv:info
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests wait while half of the cache is free. Raise --max-running-requests.
