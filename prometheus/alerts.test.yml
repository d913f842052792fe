# For `promtool test rules`. The server "sick" has every fault, and "well" stays short of each. The node "alone" is
# out of touch, and so counts no partition as serving.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="weirmq", instance="sick"}', values: 0x90 }
      - { series: 'up{job="weirmq", instance="well"}', values: 1x59 0 1x29 }
      - { series: 'weirmq_ready{instance="sick"}', values: 0x90 }
      - { series: 'weirmq_ready{instance="well"}', values: 1x58 0 0 1x29 }
      - { series: 'weirmq_disk_room_bytes{instance="sick"}', values: 1000-10x90 }
      - { series: 'weirmq_disk_room_bytes{instance="well"}', values: 1000-1x90 }
      - { series: 'weirmq_log_bytes{instance="sick"}', values: 9000+10x90 }
      - { series: 'weirmq_log_bytes{instance="well"}', values: 7000+1x90 }
      - { series: 'weirmq_memory_bytes{instance="sick"}', values: 90x90 }
      - { series: 'weirmq_memory_bytes{instance="well"}', values: 84x90 }
      - { series: 'weirmq_memory_limit_bytes{instance="sick"}', values: 100x90 }
      - { series: 'weirmq_memory_limit_bytes{instance="well"}', values: 100x90 }
      - { series: 'weirmq_messages_pending{instance="sick"}', values: 0+1000x90 }
      - { series: 'weirmq_messages_pending{instance="well"}', values: 500000+10x90 }
      - { series: 'weirmq_queue_fill_ratio{instance="sick"}', values: 0.9x90 }
      - { series: 'weirmq_queue_fill_ratio{instance="well"}', values: 0.7x90 }
      - { series: 'weirmq_publishes_refused_total{code="0x97", instance="sick"}', values: 0+120x90 }
      - { series: 'weirmq_publishes_refused_total{code="0x97", instance="well"}', values: 0+30x90 }
      - { series: 'weirmq_connections_refused_total{code="0x86", instance="sick"}', values: 0+120x90 }
      - { series: 'weirmq_connections_refused_total{code="0x86", instance="well"}', values: 0+30x90 }
      - { series: 'weirmq_connections_refused_total{code="0x80", instance="sick"}', values: 0+600x90 }
      - { series: 'weirmq_connections_refused_total{code="0x80", instance="well"}', values: 0+600x90 }
      - { series: 'weirmq_certificate_expiry_timestamp_seconds{file="rsa", instance="sick"}', values: 1000000x90 }
      - { series: 'weirmq_certificate_expiry_timestamp_seconds{file="rsa", instance="well"}', values: 2000000x90 }
      - { series: 'weirmq_acme_failing{instance="sick"}', values: 1x90 }
      - { series: 'weirmq_acme_failing{instance="well"}', values: 0x50 1x9 0x29 }
      - { series: 'weirmq_mail_failures_total{instance="sick"}', values: 0+1x90 }
      - { series: 'weirmq_mail_failures_total{instance="well"}', values: 0+1x90 }
      - { series: 'weirmq_mail_sent_total{instance="sick"}', values: 7x90 }
      - { series: 'weirmq_mail_sent_total{instance="well"}', values: 7+1x90 }
      - { series: 'weirmq_connectors{state="retrying", instance="sick"}', values: 1x90 }
      - { series: 'weirmq_connectors{state="retrying", instance="well"}', values: 0x50 1x9 0x29 }
      - { series: 'weirmq_connector_dead_letters_total{instance="sick"}', values: 0+1x90 }
      - { series: 'weirmq_connector_dead_letters_total{instance="well"}', values: 5x90 }
      - { series: 'weirmq_cluster_in_touch{instance="sick"}', values: 1x90 }
      - { series: 'weirmq_cluster_in_touch{instance="well"}', values: 1x90 }
      - { series: 'weirmq_cluster_partitions{instance="sick"}', values: 16x90 }
      - { series: 'weirmq_cluster_partitions{instance="well"}', values: 16x90 }
      - { series: 'weirmq_cluster_partitions_serving{instance="sick"}', values: 12x90 }
      - { series: 'weirmq_cluster_partitions_serving{instance="well"}', values: 16x59 8 16x29 }
      - { series: 'weirmq_cluster_storage_bytes{instance="sick"}', values: 85x90 }
      - { series: 'weirmq_cluster_storage_bytes{instance="well"}', values: 75x90 }
      - { series: 'weirmq_cluster_storage_limit_bytes{instance="sick"}', values: 100x90 }
      - { series: 'weirmq_cluster_storage_limit_bytes{instance="well"}', values: 100x90 }
      - { series: 'weirmq_cluster_in_touch{instance="alone"}', values: 0x90 }
      - { series: 'weirmq_cluster_partitions{instance="alone"}', values: 16x90 }
      - { series: 'weirmq_cluster_partitions_serving{instance="alone"}', values: 0x90 }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - { labels: '{alertname="WeirMQDown", instance="sick"}', value: 1 }
          - { labels: '{alertname="WeirMQNotReady", instance="sick"}', value: 1 }
          - { labels: '{alertname="WeirMQDiskLow", instance="sick"}', value: 1 }
          - { labels: '{alertname="WeirMQDiskFilling", instance="sick"}', value: 1 }
          - { labels: '{alertname="WeirMQMemoryHigh", instance="sick"}', value: 1 }
          - { labels: '{alertname="WeirMQBacklogGrowing", instance="sick"}', value: 1 }
          - { labels: '{alertname="WeirMQQueueFilling", instance="sick"}', value: 1 }
          - { labels: '{alertname="WeirMQPublishesRefused", instance="sick"}', value: 1 }
          - { labels: '{alertname="WeirMQConnectionsRefused", instance="sick"}', value: 1 }
          - { labels: '{alertname="WeirMQCertificateExpiring", instance="sick"}', value: 1 }
          - { labels: '{alertname="WeirMQRenewalFailing", instance="sick"}', value: 1 }
          - { labels: '{alertname="WeirMQMailFailing", instance="sick"}', value: 1 }
          - { labels: '{alertname="WeirMQConnectorDown", instance="sick"}', value: 1 }
          - { labels: '{alertname="WeirMQConnectorDeadLetters", instance="sick"}', value: 1 }
          - { labels: '{alertname="WeirMQNodeOutOfTouch", instance="alone"}', value: 1 }
          - { labels: '{alertname="WeirMQPartitionsDown", instance="sick"}', value: 1 }
          - { labels: '{alertname="WeirMQClusterStorageHigh", instance="sick"}', value: 1 }
    alert_rule_test:
      - alertname: WeirMQConnectionsRefused
        eval_time: 60m
        exp_alerts:
          - exp_labels: { instance: sick, code: "0x86", severity: warning }
            exp_annotations:
              summary: Connections are being refused with 0x86
              description: The log has the cause and the fix of each.
