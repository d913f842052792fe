# Alerts for WeirMQ. List this file under rule_files, and call the scrape job "weirmq".
# Connections that fail before their CONNECT (code 0x80) raise no alert, as port scanners cause them.
groups:
  - name: weirmq
    rules:
      - alert: WeirMQDown
        expr: up{job="weirmq"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The server does not answer Prometheus"
          description: "Run `weirmq status`, and read its log."
      - alert: WeirMQNotReady
        expr: weirmq_ready == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The server takes no new clients"
          description: "`weirmq status` says why."
      - alert: WeirMQDiskLow
        expr: weirmq_disk_room_bytes / (weirmq_disk_room_bytes + weirmq_log_bytes) < 0.1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Less than a tenth of the space for messages is left"
          description: "Find the largest queues with `weirmq client list --sort storage`, or raise max_disk."
      - alert: WeirMQDiskFilling
        expr: predict_linear(weirmq_disk_room_bytes[1h], 4 * 3600) < 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "At this rate, the space for messages is gone within four hours"
          description: "`weirmq broker list` shows which broker holds the most."
      - alert: WeirMQMemoryHigh
        expr: weirmq_memory_bytes / weirmq_memory_limit_bytes > 0.85
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Clients hold over 85% of max_memory"
          description: "At the limit, new sessions, subscriptions and retained messages are refused."
      - alert: WeirMQBacklogGrowing
        expr: weirmq_messages_pending > 10000 and weirmq_messages_pending > 1.05 * (weirmq_messages_pending offset 15m)
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "The backlog has kept growing for half an hour"
          description: "`weirmq client list --sort queued` shows who is behind, and `weirmq why` the reason."
      - alert: WeirMQQueueFilling
        expr: weirmq_queue_fill_ratio > 0.8
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A queue is over 80% full"
          description: "At its limit, its publishers are refused. `weirmq client list` shows it among the first."
      - alert: WeirMQPublishesRefused
        expr: rate(weirmq_publishes_refused_total[5m]) > 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Publishes are being refused with {{ $labels.code }}"
          description: "The findings in `weirmq client list` name the clients and the cause."
      - alert: WeirMQConnectionsRefused
        expr: rate(weirmq_connections_refused_total{code!="0x80"}[5m]) > 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Connections are being refused with {{ $labels.code }}"
          description: "The log has the cause and the fix of each."
      - alert: WeirMQCertificateExpiring
        expr: weirmq_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The certificate {{ $labels.file }} has less than 14 days left"
          description: "`weirmq status` says what to do."
      - alert: WeirMQRenewalFailing
        expr: weirmq_acme_failing == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A certificate could not be got by ACME"
          description: "`weirmq status` has the reason that the CA gives."
      - alert: WeirMQMailFailing
        expr: increase(weirmq_mail_failures_total[30m]) > 2 and increase(weirmq_mail_sent_total[30m]) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Mail is not being sent"
          description: "The log has the answer of the SMTP server."
      - alert: WeirMQConnectorDown
        expr: weirmq_connectors{state="retrying"} > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A connector cannot deliver"
          description: "Its messages are queued. `weirmq connector list` has its last error."
      - alert: WeirMQConnectorDeadLetters
        expr: increase(weirmq_connector_dead_letters_total[15m]) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "A connector has given up messages"
          description: "`weirmq connector show` says why the far side refused them."
      - alert: WeirMQNodeOutOfTouch
        expr: weirmq_cluster_in_touch == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "This node does not reach a quorum of the NATS servers"
          description: "Run `weirmq cluster status`, and check NATS."
      - alert: WeirMQPartitionsDown
        expr: weirmq_cluster_partitions_serving < weirmq_cluster_partitions and weirmq_cluster_in_touch == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "No node runs some partitions, so their brokers are down"
          description: "`weirmq cluster status` says why."
      - alert: WeirMQClusterStorageHigh
        expr: weirmq_cluster_storage_bytes / weirmq_cluster_storage_limit_bytes > 0.8
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The storage of NATS is over 80% full"
          description: "Purge backlogs, or raise max_file_store on each NATS server."
